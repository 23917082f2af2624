{{/* Short enough for the suffixes that Kubernetes and this chart add. */}}
{{- define "stallwatch.name" -}}
{{- $name := ternary .Release.Name (printf "%s-stallwatch" .Release.Name) (contains "stallwatch" .Release.Name) -}}
{{- $name | trunc 44 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes the chart's context and a component. */}}
{{- define "stallwatch.labels" -}}
app.kubernetes.io/name: stallwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* What all of the chart's pods have. Takes the same. */}}
{{- define "stallwatch.pod" -}}
{{- $values := (first .).Values -}}
automountServiceAccountToken: false
# A Service called stallwatch would set variables that look like the server's settings.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
tolerations: {{ toJson $values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "stallwatch.labels" . | nindent 8 }}
{{- end -}}

{{- define "stallwatch.container" -}}
ports:
  - {name: http, containerPort: 8642}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{- define "stallwatch.nginx" -}}
pid /tmp/nginx.pid;
error_log stderr;
worker_processes 2;
worker_rlimit_nofile 65536;
events { worker_connections 32768; }
http {
  access_log off;
  {{- range list "client_body" "proxy" "fastcgi" "uwsgi" "scgi" }}
  {{ . }}_temp_path /tmp/{{ . }};
  {{- end }}

  # A job lives on one replica. Any replica answers the rest.
  map $uri $job {
    ~^/api/v1/jobs/(?<id>[^/]+) $id;
    default $remote_addr;
  }
  upstream replicas {
    hash $job consistent;
    {{- range until (int .Values.replicas) }}
    server {{ include "stallwatch.name" $ }}-{{ . }}:8642 fail_timeout=10s;
    {{- end }}
    keepalive 64;
  }
  server {
    listen 8642;
    client_max_body_size 16m;
    location / {
      proxy_pass http://replicas;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_set_header Host $http_host;
      proxy_connect_timeout 2s;
      # The web page's live updates are a stream.
      proxy_buffering off;
    }
  }
}
{{- end -}}
