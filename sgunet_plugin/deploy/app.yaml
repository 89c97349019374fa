%YAML 1.2
---
application:
  title: SGU-Net abdominal organ segmentation
  version: 0.1.0
  input-formats: [file]
  output-formats: [file]

resources:
  cpu: 2
  gpu: 0
  memory: 2Gi
