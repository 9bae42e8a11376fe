# The image that `make image` builds, under the name by which the nodes can pull it.
image: localhost/iser-csi:latest
imagePullPolicy: IfNotPresent
imagePullSecrets: []
logLevel: info

target:
  # The target's management API, like https://storage.example.com:9288.
  url: ""
  # A Secret in the release's namespace. Its key "token" is the API's token, and "ca.crt" is the
  # certificate to trust the API by.
  secret: iser-csi
  # Set this if the system's certificate authorities vouch for the API, and the Secret has no ca.crt.
  publicCA: false

storageClass:
  create: true
  name: iser
  default: false
  reclaimPolicy: Delete
  # ext4 or xfs.
  fsType: ext4
  mountOptions: []
  # pool, transport, portals, failAfter, blockSize, iops and bandwidth.
  parameters:
    transport: iser

controller:
  replicas: 1
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
  resources: {}

node:
  kubeletDir: /var/lib/kubelet
  # It has the node's key, so it must outlive the pod and be readable by root alone.
  stateDir: /var/lib/goiser-csi
  # ublk or loop. The default is ublk where that works.
  frontend: ""
  nodeSelector: {}
  tolerations:
    - operator: Exists
  # Set no memory limit below 64Mi for each volume on a node.
  resources: {}

sidecars:
  registry: registry.k8s.io/sig-storage
  provisioner: csi-provisioner:v5.3.0
  attacher: csi-attacher:v4.9.0
  resizer: csi-resizer:v1.14.0
  # It is used only in a cluster that has the snapshot CRDs.
  snapshotter: csi-snapshotter:v8.3.0
