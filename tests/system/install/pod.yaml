# A DRA driver whose pod uses all that an install carries over.
apiVersion: v1
kind: ServiceAccount
metadata: {name: driver, namespace: vendor}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: driver}
rules:
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [create]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: driver}
roleRef: {kind: ClusterRole, name: driver}
subjects: [{kind: ServiceAccount, name: driver, namespace: vendor}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: settings, namespace: vendor}
rules: [{apiGroups: [""], resources: [configmaps], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: settings, namespace: vendor}
roleRef: {kind: Role, name: settings}
subjects: [{kind: ServiceAccount, name: driver}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: cards}
spec: {selectors: [{cel: {expression: "device.driver == 'cards.example.com'"}}]}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings, namespace: vendor}
data:
  MODE: fast
  prepare.sh: |
    #!/bin/sh
    wget -q -O /shared/prepared http://127.0.0.1:8081/index.html
---
apiVersion: v1
kind: Secret
metadata: {name: login, namespace: vendor}
stringData: {password: "hunter2\nsecond line"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cards, namespace: vendor}
spec:
  template:
    metadata: {labels: {app: cards}}
    spec:
      serviceAccountName: driver
      terminationGracePeriodSeconds: 1
      hostAliases: [{ip: 192.0.2.7, hostnames: [array.example.com]}]
      securityContext: {fsGroup: 77}
      initContainers:
      - name: sidecar
        image: example.com/specimen:1
        restartPolicy: Always
        command: [sh, -c, "mkdir /www; echo from the sidecar >/www/index.html; trap exit TERM; sleep 1; httpd -f -p 8081 -h /www & wait"]
        startupProbe: {tcpSocket: {port: 8081}, periodSeconds: 1, failureThreshold: 30}
        livenessProbe: {httpGet: {port: web, path: /index.html}, periodSeconds: 1, timeoutSeconds: 10}
        ports: [{name: web, containerPort: 8081}]
      - name: prepare
        image: example.com/specimen:1
        command: [/scripts/prepare.sh]
        volumeMounts: [{name: scripts, mountPath: /scripts}, {name: shared, mountPath: /shared}]
      containers:
      - name: driver
        image: example.com/specimen:1
        args: [/var/lib/kubelet, dra, cards.example.com, in-pod, keeps-checkpoint]
        env:
        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
        - {name: HEALTH_PORT, value: "8082"}
        livenessProbe: {grpc: {port: 8082, service: cards}, periodSeconds: 1, timeoutSeconds: 10}
        volumeMounts:
        - {name: kubelet, mountPath: /var/lib/kubelet}
        - {name: cdi, mountPath: /var/lib/kubelet/cdi}
      - name: tools
        image: example.com/specimen:1
        command: [sh, -c, 'printf "%s|" "$@" >/shared/arguments; trap exit TERM; sleep inf & wait', sh]
        args: ["a b", "%i $HOME $$(MODE) `id`;", "$(MODE)\n--privileged", "", "$(UNKNOWN)"]
        workingDir: /not/in/the/image
        envFrom: [{configMapRef: {name: settings}}]
        env:
        - {name: PASSWORD, valueFrom: {secretKeyRef: {name: login, key: password}}}
        - {name: PLAIN, value: " \"swordfish\" # $HOME "}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        securityContext:
          runAsUser: 1000
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL], add: [NET_ADMIN]}
        livenessProbe: {exec: {command: [sh, -c, "! rm /shared/unwell"]}, periodSeconds: 1, timeoutSeconds: 10, failureThreshold: 1}
        lifecycle:
          postStart: {exec: {command: [sh, -c, "echo start >>/shared/hooks"]}}
          preStop: {exec: {command: [sh, -c, "echo stop >>/shared/hooks"]}}
        volumeMounts:
        - {name: shared, mountPath: /shared}
        - {name: login, mountPath: /login}
        - {name: scripts, mountPath: /etc/mode, subPath: MODE}
        - {name: odd, mountPath: "/in:side,ro=false", readOnly: true}
      volumes:
      - {name: kubelet, hostPath: {path: /var/lib/kubelet}}
      - {name: cdi, hostPath: {path: /var/run/cdi}}
      - {name: odd, hostPath: {path: '/srv/0000:01,"source=/etc', type: DirectoryOrCreate}}
      - {name: shared, emptyDir: {}}
      - {name: scripts, configMap: {name: settings, defaultMode: 0555}}
      - name: login
        projected:
          defaultMode: 0400
          sources:
          - secret: {name: login}
          - downwardAPI: {items: [{path: pod/labels, fieldRef: {fieldPath: metadata.labels}}]}
