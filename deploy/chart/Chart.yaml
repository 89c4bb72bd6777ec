apiVersion: v2
name: feedline
description: A pool of Feedline workers that serves one version of a pipelines.py to JAX trainers.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
