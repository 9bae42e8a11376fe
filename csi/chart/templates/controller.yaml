{{- $sidecars := dict "provisioner" (list "--default-fstype=ext4") "attacher" (list "--default-fstype=ext4") "resizer" (list "--handle-volume-inuse-error=false") }}
{{- if include "iser-csi.snapshots" . }}{{ $_ := set $sidecars "snapshotter" list }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: iser-csi
      app.kubernetes.io/instance: {{ quote .Release.Name }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      priorityClassName: system-cluster-critical
      hostNetwork: {{ .Values.controller.hostNetwork }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ quote .Values.imagePullPolicy }}
          args:
            - controller
            - {{ printf "--server=%s" (required "set target.url to the target's management API, like https://storage.example.com:9288" .Values.target.url) | quote }}
            - --token-file=/target/token
            {{- if not .Values.target.publicCA }}
            - --ca-file=/target/ca.crt
            {{- end }}
            - {{ printf "--log-level=%s" .Values.logLevel | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.controller.resources }}
          {{- include "iser-csi.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: target, mountPath: /target, readOnly: true}
        {{- range $name, $args := $sidecars }}
        - name: {{ $name }}
          image: {{ printf "%s/%s" $.Values.sidecars.registry (get $.Values.sidecars $name) | quote }}
          imagePullPolicy: {{ quote $.Values.imagePullPolicy }}
          args: {{ concat (list "--csi-address=/csi/csi.sock" "--leader-election" "--timeout=2m") $args | toJson }}
          resources: {{ toJson $.Values.controller.resources }}
          {{- include "iser-csi.unprivileged" $ | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- end }}
      volumes:
        - name: socket
          emptyDir: {}
        - name: target
          secret:
            secretName: {{ quote .Values.target.secret }}
            defaultMode: 288 # 0440
