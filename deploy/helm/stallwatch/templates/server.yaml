{{- $name := include "stallwatch.name" . }}
{{- $labels := include "stallwatch.labels" (list . "server") }}
{{- if and (gt (int .Values.replicas) 1) (not .Values.postgresql) }}
{{- fail "several replicas need a shared database: set postgresql=true" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  stallwatch.toml: {{ .Values.config | quote }}
---
# Each replica has the metrics of its own jobs, so Prometheus scrapes them all, through this.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: http, port: 8642}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}-replicas
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ .Values.config | sha256sum | quote }}
    spec:
      {{- include "stallwatch.pod" (list . "server") | nindent 6 }}
      containers:
        - name: server
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --listen=0.0.0.0:8642
            - --config=/etc/stallwatch/stallwatch.toml
            - --data-dir=/data
            {{- with .Values.ingress }}
            {{- if .host }}
            - --public-url=http{{ if .tlsSecret }}s{{ end }}://{{ .host }}
            {{- end }}
            {{- end }}
          envFrom:
            - secretRef: {name: {{ .Values.secret | quote }}}
          {{- if .Values.postgresql }}
          # Named one by one, so that no replica starts without them.
          env:
            {{- range list "STALLWATCH_DATABASE" "STALLWATCH_JOB_TOKEN_KEY" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $.Values.secret | quote }}, key: {{ . }}}
            {{- end }}
          {{- end }}
          {{- include "stallwatch.container" . | nindent 10 }}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          # Patient, since a server is busiest just when a large job stalls.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/stallwatch, readOnly: true}
            - {name: secret, mountPath: /run/stallwatch, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: secret
          secret: {secretName: {{ .Values.secret | quote }}}
        - {name: tmp, emptyDir: {}}
  {{- if .Values.postgresql }}
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size | quote }}}
  {{- end }}
