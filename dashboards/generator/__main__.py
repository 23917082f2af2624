"""Writes each dashboard as JSON, by default over the committed one."""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.generator.cluster import cluster_dashboard
from dashboards.generator.job import job_dashboard

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "grafana"
for name, builder in {"cluster": cluster_dashboard(), "job": job_dashboard()}.items():
    text = json.dumps(builder.build(), cls=JSONEncoder, indent=1, sort_keys=True)
    (folder / f"{name}.json").write_text(text + "\n")
