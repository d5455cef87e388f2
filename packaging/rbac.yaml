# What nodeplug needs in a cluster. Apply it once, and give each machine credentials in the group nodeplug:nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeplug
rules:
  # Publishing. Some clusters let only those who may delete a CSINode or a Lease say which Node owns it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes], verbs: [get, list, watch, create, patch, delete]}
  # Volumes.
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csidrivers], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  # DRA. From Kubernetes 1.36, allocating and reserving need the binding subresource too. The daemon creates the
  # resource claims of --device and --claim-template, and deletes only those.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules, resourceclaimtemplates], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, create, patch, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nodeplug
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nodeplug}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "nodeplug:nodes"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodeplug
  namespace: kube-node-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodeplug
  namespace: kube-node-lease
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeplug}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "nodeplug:nodes"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nodeplug
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: nodeplug
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nodeplug}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "nodeplug:nodes"}]
---
# Not bound here. Bind it in each namespace that holds secrets which volumes name:
#   kubectl create rolebinding nodeplug-secrets -n NAMESPACE --clusterrole=nodeplug-secrets --group=nodeplug:nodes
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeplug-secrets
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
# Not bound here, since it lets its holder see and change every request to the cluster. Bind it for the machines that
# have --webhook-address:
#   kubectl create clusterrolebinding nodeplug-webhooks --clusterrole=nodeplug-webhooks --user=nodeplug:NODE
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nodeplug-webhooks
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [get, list, watch, create, update, delete]
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [get, list, watch, patch]}
