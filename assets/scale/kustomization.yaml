# kubectl apply -k . ; docs/serving.md lists what to set first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [vllm.yaml, router.yaml, shim.yaml]
configMapGenerator:
  - name: router
    files: [nginx.conf]
images:
  - name: oneletter
    newName: oneletter  # where you pushed the image that the Dockerfile builds
    newTag: 0.1.0
