# Two trainer hosts that read from the release "loaders" in the same namespace.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  # Gives each host a DNS name, so that all hosts can reach JAX's coordinator on host 0.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0  # One host cannot restart without the others.
  template:
    metadata:
      labels:
        feedline/fleet: loaders  # The release's PodMonitor then scrapes these pods too.
    spec:
      subdomain: trainer
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: trainer:0.1.0  # Yours, with JAX, Feedline and train.py.
          command: [python, train.py]
          env:
            - {name: WORKERS, value: "loaders:7070"}
            - {name: FEEDLINE_TLS_CA, value: /etc/feedline/ca.crt}
            - {name: FEEDLINE_TOKEN_FILE, value: /etc/feedline/token}
            - {name: COORDINATOR, value: "trainer-0.trainer:8476"}
            - {name: HOSTS, value: "2"}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: metrics, containerPort: 9071}
          resources:
            limits: {nvidia.com/gpu: 8}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/feedline, readOnly: true}
      volumes:
        - name: credentials
          secret: {secretName: loaders-trainer}
