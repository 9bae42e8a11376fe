# The node's pod never calls Kubernetes or the target's API, so it gets no token for either.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-node
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: iser-csi
      app.kubernetes.io/instance: {{ quote .Release.Name }}
      app.kubernetes.io/component: node
  # On loop a restart fails the node's I/O, so it is left to the administrator to drain the node first.
  updateStrategy:
    type: {{ eq .Values.node.frontend "loop" | ternary "OnDelete" "RollingUpdate" }}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      # RDMA devices are in the host's network namespace, and ublk works only in its PID namespace.
      hostNetwork: true
      hostPID: true
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.node.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.node.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: driver
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ quote .Values.imagePullPolicy }}
          args:
            - node
            - --node-name=$(NODE_NAME)
            - {{ printf "--kubelet-dir=%s" .Values.node.kubeletDir | quote }}
            - {{ printf "--frontend=%s" .Values.node.frontend | quote }}
            - {{ printf "--log-level=%s" .Values.logLevel | quote }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.node.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote .Values.node.kubeletDir }}, mountPropagation: Bidirectional}
            - {name: state, mountPath: /var/lib/goiser-csi}
            - {name: dev, mountPath: /dev}
      volumes:
        - name: kubelet
          hostPath: {path: {{ quote .Values.node.kubeletDir }}, type: Directory}
        - name: state
          hostPath: {path: {{ quote .Values.node.stateDir }}, type: DirectoryOrCreate}
        - name: dev
          hostPath: {path: /dev, type: Directory}
