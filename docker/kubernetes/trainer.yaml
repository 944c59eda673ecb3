# Steps the pool with a random policy. Put your own image and command here.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
  labels:
    app.kubernetes.io/component: trainer
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: zmqvec
          args: [run, --num-envs, "64", --steps, "1000", --min-workers, "1", --on-failure, restore, --rebalance]
          env:
            - name: ZMQVEC_WORKERS
              value: sim
            - name: ZMQVEC_KEYS
              value: /keys
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: keys
              mountPath: /keys
              readOnly: true
      volumes:
        - name: keys
          secret:
            secretName: zmqvec-client
            defaultMode: 0440
