# Replace `training` by your image, which needs no stallwatch, and `stallwatch:0.1.0` by the image
# of deploy/Dockerfile.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: train
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/mpiuser/.ssh
  runPolicy:
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          securityContext: &user
            runAsUser: 1000
            runAsGroup: 1000
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: launcher
              image: training
              # Ranks start through the workers' sshd, which drops the pod's environment.
              # So `watch` takes what the probe needs from the volume.
              command: [mpirun, -n, "2", sh, /stallwatch/watch, python, train.py]
              securityContext: &unprivileged
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    Worker:
      replicas: 2
      template:
        spec:
          # The sidecar reads the ranks' /proc, so it shares their processes and their user.
          shareProcessNamespace: true
          securityContext: *user
          volumes:
            - name: stallwatch
              emptyDir: {medium: Memory, sizeLimit: 128Mi}
            - name: stallwatch-token
              secret: {secretName: stallwatch-report-token}
          initContainers:
            - name: stallwatch-probe
              image: stallwatch:0.1.0
              args: [sidecar, --copy-probe, /stallwatch, --job-id, $(NAMESPACE).$(STALLWATCH_JOB)]
              env:
                - name: NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
                - name: STALLWATCH_JOB
                  valueFrom:
                    fieldRef: {fieldPath: "metadata.labels['training.kubeflow.org/job-name']"}
                - name: STALLWATCH_HOST
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                # The job's options go here too, such as STALLWATCH_STALL_AFTER.
              securityContext: *unprivileged
              volumeMounts:
                - &stallwatch {name: stallwatch, mountPath: /stallwatch}
            - name: stallwatch-sidecar
              image: stallwatch:0.1.0
              restartPolicy: Always
              args: [sidecar]
              env:
                - {name: STALLWATCH_SERVER, value: "http://stallwatch.monitoring:8642"}
                - {name: STALLWATCH_SHM_DIR, value: /stallwatch}
                - {name: STALLWATCH_TOKEN_FILE, value: /run/stallwatch/token}
              resources:
                requests: {cpu: 20m, memory: 128Mi}
              securityContext: *unprivileged
              volumeMounts:
                - *stallwatch
                - {name: stallwatch-token, mountPath: /run/stallwatch, readOnly: true}
          containers:
            - name: worker
              image: training
              command: [/usr/sbin/sshd, -De, -f, /home/mpiuser/.sshd_config]
              securityContext: *unprivileged
              volumeMounts:
                - *stallwatch
