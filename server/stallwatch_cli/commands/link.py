"""``stallwatch link``"""

import contextlib

from stallwatch_agent.errors import ServerError, UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_cli import local_jobs, lookup
from stallwatch_cli.client import connect
from stallwatch_cli.render import page_link
from stallwatch_cli.server_options import JobName, with_access


@with_access
def app(access: ServerAccess, job: JobName = None) -> None:
    """Print the address of a job's web page, with a token that opens that job alone."""
    if lookup.means_own_jobs(access):
        job_id = lookup.find_saved(job).job.id
        info = local_jobs.read_server(job_id)
        if info is None:
            raise UserError(f"{job_id} has ended, and its page too. See stallwatch why {job_id}.")
        print(page_link(info.url, job_id, info.read_token))
        return
    client = connect(access)
    with lookup.explaining_absence(access):
        job_id = lookup.find_on_server(client, job)
    job_token = ""
    # Only a job's owner gets one. Others sign in, since their own token must not be in a link.
    with contextlib.suppress(ServerError):
        job_token = client.claim(job_id).read_token
    print(page_link(client.url, job_id, job_token))
