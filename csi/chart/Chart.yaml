apiVersion: v2
name: iser-csi
description: Kubernetes volumes from an iser-target, over iSER or iSCSI
type: application
version: 1.0.0
kubeVersion: ">=1.29.0-0"
