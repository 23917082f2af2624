{{- $name := include "stallwatch.name" . }}
{{- $front := ternary "router" "server" (gt (int .Values.replicas) 1) }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "stallwatch.labels" (list . "entrance") | nindent 4 }}
spec:
  selector: {{- include "stallwatch.labels" (list . $front) | nindent 4 }}
  ports:
    - {name: http, port: 8642}
{{- with .Values.ingress }}
{{- if .host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "stallwatch.labels" (list $ "entrance") | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ .host | quote }}]
      secretName: {{ .tlsSecret | quote }}
  {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: http}
{{- end }}
{{- end }}
