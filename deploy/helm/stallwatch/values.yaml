image:
  # Build deploy/Dockerfile and push it to your registry.
  repository: stallwatch
  # By default, the chart's appVersion.
  tag: ""
  pullSecrets: []

# A Secret of yours. Its keys are the variables of secret settings: STALLWATCH_REPORT_TOKEN,
# STALLWATCH_READ_TOKEN, STALLWATCH_WEBHOOK... Each is also a file in /run/stallwatch, for `config`.
secret: stallwatch

# The server's settings, as TOML. They go into a ConfigMap, so name secrets by their files:
#   [receivers.team]
#   type = "slack"
#   url_file = "/run/stallwatch/SLACK_URL"
config: ""

# More than one needs `postgresql`.
replicas: 1

# Takes STALLWATCH_DATABASE and STALLWATCH_JOB_TOKEN_KEY from the Secret, and needs no volume.
postgresql: false

# For SQLite.
storage:
  size: 5Gi
  className: ""

resources:
  requests: {cpu: 250m, memory: 512Mi}

# With several replicas, nginx stands before them and hashes on the job id in the path.
router:
  image: nginxinc/nginx-unprivileged:1.28-alpine
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}

ingress:
  # Empty for no Ingress. Pages link to this host.
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

nodeSelector: {}
tolerations: []
