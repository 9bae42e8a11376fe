image: localhost/iser-csi:test
imagePullPolicy: Never
target:
  url: https://127.0.0.1:9288
storageClass:
  parameters:
    portals: [192.0.2.1]
    failAfter: 10m
    bandwidth: 1073741824
controller:
  hostNetwork: true
node:
  kubeletDir: /run/kubelet
