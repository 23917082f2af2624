"""Coordinates servers that share one PostgreSQL, through it. Everything here blocks."""

from collections.abc import Mapping
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql

from stallwatch_server.store import queries
from stallwatch_server.store.schema import jobs, replicas

_INHERITED_AT_ONCE = 200


class ReplicaNews(NamedTuple):
    beats: dict[str, int]
    """Of the other replicas. A count rather than a time, so that no clocks are compared."""
    moved: list[str]
    """Jobs in memory here that another replica has taken."""
    inherited: queries.Snapshot


def beat(connection: sql.Connection, replica: str) -> None:
    connection.execute(
        postgresql.insert(replicas)
        .values(id=replica, beats=0)
        .on_conflict_do_update(index_elements=["id"], set_={"beats": replicas.c.beats + 1})
    )


def exchange(
    connection: sql.Connection, replica: str, in_memory: list[str], dead: Mapping[str, int]
) -> ReplicaNews:
    """Show that this replica lives, and take over the jobs of those that do not."""
    beat(connection, replica)
    for name, beats in dead.items():
        connection.execute(
            replicas.delete().where(replicas.c.id == name, replicas.c.beats == beats)
        )
    is_here = jobs.c.id == sql.any_(sql.literal(in_memory, postgresql.ARRAY(sql.String)))
    is_orphan = jobs.c.replica.not_in(sql.select(replicas.c.id).where(replicas.c.id != replica))
    orphans = connection.scalars(
        sql.select(jobs.c.id)
        .where(jobs.c.active, is_orphan, ~is_here)
        .limit(_INHERITED_AT_ONCE)
        .with_for_update(skip_locked=True)
    ).all()
    if orphans:
        connection.execute(jobs.update().where(jobs.c.id.in_(orphans)).values(replica=replica))
    others = connection.execute(replicas.select().where(replicas.c.id != replica))
    moved = sql.select(jobs.c.id).where(is_here, jobs.c.replica != replica)
    return ReplicaNews(
        beats={row.id: row.beats for row in others},
        moved=list(connection.scalars(moved)),
        inherited=queries.load_jobs(connection, orphans),
    )
