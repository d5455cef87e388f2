name: app
services:
  worker:
    image: example.com/worker:1
    runtime: nodeplug
    annotations: {nodeplug.local/request: "device=example.com/gpu=1"}
    deploy: {replicas: 4}
    volumes: [data:/data]
volumes:
  data: {driver: nodeplug, driver_opts: {class: fast, size: 10Gi}}
