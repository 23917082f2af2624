"""The few kinds of panel that both dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

CLUSTER_UID, JOB_UID = "stallwatch-cluster", "stallwatch-job"
SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = stat.Panel | table.Panel | timeseries.Panel


class Column(NamedTuple):
    title: str
    query: str
    unit: str = "short"


def _query(expression: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(ascii_uppercase[index])


def _setting(name: str, value: object) -> models.DynamicConfigValue:
    return models.DynamicConfigValue(id_val=name, value=value)


def _transformation(name: str, **settings: Any) -> models.DataTransformerConfig:
    return models.DataTransformerConfig(id_val=name, options=settings)


def figure(title: str, query: str, unit: str = "short", *, alarming: bool = False) -> stat.Panel:
    """One number. An ``alarming`` one turns red from 1."""
    steps = [models.Threshold(color="text")]
    if alarming:
        steps.append(models.Threshold(value=1, color="red"))
    return (
        stat.Panel()
        .title(title)
        .with_target(_query(query).instant())
        .unit(unit)
        .no_value("none")
        .thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(options.BigValueGraphMode.NONE)
        .height(4)
    )


def word(title: str, query: str, label: str) -> stat.Panel:
    """The value of a label."""
    return (
        figure(title, query)
        .targets([_query(query).instant().legend_format("{{" + label + "}}")])
        .text_mode(options.BigValueTextMode.NAME)
    )


def graph(
    title: str,
    series: Mapping[str, str],
    unit: str = "short",
    *,
    about: str = "",
    stacked: bool = False,
) -> timeseries.Panel:
    """``series`` has a query for each legend."""
    queries = [
        _query(query, index).range().legend_format(legend)
        for index, (legend, query) in enumerate(series.items())
    ]
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.LIST)
        .placement(options.LegendPlacement.BOTTOM)
    )
    panel = timeseries.Panel().title(title).targets([*queries]).unit(unit).min(0).legend(legend)
    if about:
        panel.description(about)
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(40)
    return panel.show_points(options.VisibilityMode.NEVER).height(8)


def listing(
    title: str, labels: Mapping[str, str], columns: Sequence[Column], *, about: str
) -> table.Panel:
    """A row for each set of ``labels``, which every query must have. The first column sorts."""
    queries = [
        _query(column.query, index).instant().format(PromQueryFormat.TABLE)
        for index, column in enumerate(columns)
    ]
    # Grafana names a value after its query only where there are several.
    values = [f"Value #{letter}" for letter in ascii_uppercase] if len(columns) > 1 else ["Value"]
    names = {
        **labels,
        **{value: column.title for value, column in zip(values, columns, strict=False)},
    }
    panel = (
        table.Panel()
        .title(title)
        .description(about)
        .targets([*queries])
        .with_transformation(_transformation("merge"))
        .with_transformation(
            _transformation(
                "organize",
                excludeByName={"Time": True},
                indexByName={name: index for index, name in enumerate(names)},
                renameByName=names,
            )
        )
        .sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
        .filterable(True)
        .height(9)
    )
    for column in columns:
        panel.override_by_name(column.title, [_setting("unit", column.unit)])
    if "training_job" in labels:
        choices = "var-job=${__value.raw}&${datasource:queryparam}&${__url_time_range}"
        link = {"title": "Open the job's dashboard", "url": f"/d/{JOB_UID}?{choices}"}
        panel.override_by_name(labels["training_job"], [_setting("links", [link])])
    return panel


def board(
    uid: str, title: str, sections: Mapping[str, Sequence[Sequence[Panel]]]
) -> dashboard.Dashboard:
    """A section is lines of panels, which share its width equally."""
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    siblings = (
        dashboard.DashboardLink("stallwatch")
        .type(models.DashboardLinkType.DASHBOARDS)
        .tags(["stallwatch"])
        .keep_time(True)
        .include_vars(True)
    )
    made = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["stallwatch"])
        .refresh("30s")
        .time("now-3h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(source)
        .link(siblings)
    )
    number = 0
    for heading, lines in sections.items():
        made.with_row(dashboard.Row(heading).id(number := number + 1))
        for line in lines:
            for panel in line:
                made.with_panel(
                    panel.id(number := number + 1).datasource(SOURCE).span(24 // len(line))
                )
    return made
