{{- define "iser-csi.driver" -}}iser.goiser.github.io{{- end }}

{{- define "iser-csi.snapshots" -}}
{{- if .Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1" }}true{{ end }}
{{- end }}

{{- define "iser-csi.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
