{{- /* Reports from inside the cluster pass no Ingress, so the hashing is done behind the Service. */}}
{{- if gt (int .Values.replicas) 1 }}
{{- $name := include "stallwatch.name" . }}
{{- $labels := include "stallwatch.labels" (list . "router") }}
{{- range until (int .Values.replicas) }}
# nginx looks an address up once, and a Service keeps its address when its pod is replaced.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ . }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector:
    statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . }}
  ports:
    - {name: http, port: 8642}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-router
  labels: {{- $labels | nindent 4 }}
data:
  nginx.conf: | {{- include "stallwatch.nginx" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ include "stallwatch.nginx" . | sha256sum | quote }}
    spec:
      {{- include "stallwatch.pod" (list . "router") | nindent 6 }}
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command: [nginx, -e, stderr, -c, /etc/router/nginx.conf, -g, "daemon off;"]
          {{- include "stallwatch.container" . | nindent 10 }}
          readinessProbe:
            tcpSocket: {port: http}
          resources: {{ toJson .Values.router.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/router, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}-router}
        - {name: tmp, emptyDir: {}}
{{- end }}
