# docs/kubernetes.md explains these.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - hosts.yaml
  - front.yaml
images: # the Dockerfile's two targets; put your registry in newName
  - {name: trtllm-router, newName: trtllm-router, newTag: 0.1.0}
  - {name: trtllm-router-front, newName: trtllm-router-front, newTag: 0.1.0}
configMapGenerator: # a change to either file replaces its pods, one at a time
  - {name: trtllm-hosts, files: [router.yaml=config/host.yaml]}
  - {name: trtllm-front, files: [router.yaml=config/front.yaml]}
