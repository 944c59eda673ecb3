# docs/deployment.md shows how to make the two Secrets, and how to apply this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - trainer.yaml
images:
  - name: zmqvec
    newName: registry.example.com/zmqvec # Where you pushed the image.
    newTag: "0.1.0"
