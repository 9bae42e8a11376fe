apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ include "iser-csi.driver" . }}
spec:
  attachRequired: true
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
{{- with .Values.storageClass }}
{{- if .create }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote .name }}
  annotations:
    storageclass.kubernetes.io/is-default-class: {{ quote .default }}
provisioner: {{ include "iser-csi.driver" $ }}
reclaimPolicy: {{ quote .reclaimPolicy }}
allowVolumeExpansion: true
mountOptions: {{ toJson .mountOptions }}
parameters:
  csi.storage.k8s.io/fstype: {{ quote .fsType }}
  {{- range $key, $value := .parameters }}
  {{- /* Helm would write a large number with an exponent, and a list in brackets. */}}
  {{- if kindIs "float64" $value }}{{ $value = toJson $value }}{{ end }}
  {{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
  {{ quote $key }}: {{ quote $value }}
  {{- end }}
{{- if include "iser-csi.snapshots" $ }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote .name }}
driver: {{ include "iser-csi.driver" $ }}
deletionPolicy: Delete
{{- end }}
{{- end }}
{{- end }}
