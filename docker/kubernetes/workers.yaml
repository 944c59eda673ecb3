# Headless: the name `sim` resolves to every ready worker. A batch lives on one worker, so a load balancer
# between the client and the workers would lose it.
apiVersion: v1
kind: Service
metadata:
  name: sim
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: zmqvec-sim
  ports:
    - name: zmqvec
      port: 5555
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sim
spec:
  replicas: 4
  # An old worker goes only once a new one has passed its preflight, and trainers have had time to find it:
  # a cluster's DNS may cache the Service's addresses for 30 s.
  minReadySeconds: 30
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: zmqvec-sim
  template:
    metadata:
      labels:
        app.kubernetes.io/name: zmqvec-sim
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named zmqvec would fill the environment with ZMQVEC_ variables.
      shareProcessNamespace: true # The pod's first process then reaps what a simulator leaves behind.
      terminationGracePeriodSeconds: 45 # More than the hand-over and the worker's grace of 8 s together.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # Lets the image's user read the keys.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: sim
          image: zmqvec
          args: [serve, CartPole-v1]
          env:
            - name: ZMQVEC_KEYS
              value: /keys
            - name: ZMQVEC_ALLOW_SNAPSHOTS # Their key is derived from the Secret zmqvec-server.
              value: "true"
            - name: ZMQVEC_ALLOW_POLICIES
              value: "true"
            - name: ZMQVEC_MAX_POLICY_MEMORY_MB # In each runner. Together they must stay below the pod's limit.
              value: "256"
            - name: ZMQVEC_PREFLIGHT
              value: "true"
            - name: ZMQVEC_HANDOVER
              value: "30"
          terminationMessagePolicy: FallbackToLogsOnError # `kubectl describe` then shows a failed preflight.
          ports:
            - name: zmqvec
              containerPort: 5555
          resources:
            requests:
              cpu: "2"
              memory: 1Gi
            limits:
              cpu: "2" # The worker counts its cores from this. Without it, it would count the whole node's.
              memory: 1Gi
          startupProbe:
            tcpSocket:
              port: zmqvec
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            tcpSocket:
              port: zmqvec
            periodSeconds: 5
          # An open port does not show that the worker answers.
          livenessProbe:
            exec:
              command: [zmqvec, status, "127.0.0.1:5555"]
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: keys
              mountPath: /keys
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir: {}
        - name: keys
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: zmqvec-server
              - secret:
                  name: zmqvec-client # The liveness probe is a client too.
                  items:
                    - key: client.key
                      path: authorized/client.key
                    - key: client.key_secret
                      path: client.key_secret
                    - key: server.key
                      path: server.key
---
# Draining nodes takes one worker at a time, so that a trainer has somewhere to move its envs.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sim
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: zmqvec-sim
