# A valid object of each kind that the built-in API lets a client write, under the path of its collection.
# No volume names a directory, since a changed path could be any on this machine.
- path: /api/v1/namespaces
  object: {metadata: {name: team, labels: {a.com/b: c}}}
- path: /api/v1/namespaces/default/configmaps
  object:
    metadata:
      name: map
      labels: {zone: east, cores: '8'}
      annotations: {a.com/note: text}
      finalizers: [a.com/first, a.com/second]
      ownerReferences: [{apiVersion: v1, kind: Node, name: n1, uid: u, controller: true}]
    data: {a: b}
    binaryData: {c: YQ==}
    immutable: false
- path: /api/v1/namespaces/default/secrets
  object: {metadata: {name: secret}, type: Opaque, stringData: {a: b}, data: {c: YQ==}}
- path: /api/v1/namespaces/default/events
  object:
    metadata: {name: event}
    involvedObject: {kind: Pod, namespace: default, name: x}
    reason: Started
    type: Normal
    count: 2
    firstTimestamp: '2020-01-01T01:00:00.5+01:00'
- path: /apis/coordination.k8s.io/v1/namespaces/default/leases
  object:
    metadata: {name: lease}
    spec: {holderIdentity: me, leaseDurationSeconds: 15, renewTime: '2020-01-01T00:00:00.000001Z'}
- path: /apis/resource.k8s.io/v1/deviceclasses
  object:
    metadata: {name: gpu}
    spec:
      selectors: [{cel: {expression: "device.capacity['d'].memory.compareTo(quantity('1Mi')) > 0"}}]
      extendedResourceName: a.com/gpu
      config: [{opaque: {driver: d, parameters: {kind: Config, size: 1}}}]
- path: /apis/resource.k8s.io/v1/devicetaintrules
  object:
    metadata: {name: rule}
    spec:
      deviceSelector: {driver: d, pool: p, device: g1}
      taint: {key: a.com/hot, value: very, effect: NoExecute, timeAdded: '2020-01-01T00:00:00Z'}
- path: /apis/resource.k8s.io/v1/resourceslices
  object:
    metadata: {name: counters}
    spec:
      driver: d
      nodeName: n1
      pool: {name: p, generation: 1, resourceSliceCount: 2}
      sharedCounters: [{name: card, counters: {memory: {value: 1.5Gi}}}]
- path: /apis/resource.k8s.io/v1/resourceslices
  object:
    metadata: {name: devices}
    spec:
      driver: d
      nodeName: n1
      pool: {name: p, generation: 1, resourceSliceCount: 2}
      devices:
        - name: g0
          attributes: {index: {int: 0}, a.com/ok: {bool: false}, model: {string: big}, v: {version: 1.2.3}}
          capacity: {memory: {value: 1024Mi}}
          consumesCounters: [{counterSet: card, counters: {memory: {value: 1Gi}}}]
        - name: g1
          allowMultipleAllocations: true
          taints: [{key: hot, effect: NoSchedule}]
          capacity:
            memory: {value: 10G, requestPolicy: {default: 1G, validValues: [1G, 2G]}}
            rate: {value: 10e5, requestPolicy: {default: 2k, validRange: {min: 1k, max: 9k, step: 1k}}}
- path: /apis/resource.k8s.io/v1/namespaces/default/resourceclaims
  object:
    metadata: {name: claim}
    spec:
      devices:
        requests:
          - name: r
            exactly:
              deviceClassName: gpu
              count: 1
              tolerations: [{key: hot, value: very}, {operator: Exists, effect: NoExecute, tolerationSeconds: 0}]
              capacity: {requests: {memory: 1000M}}
          - {name: s, firstAvailable: [{name: big, deviceClassName: gpu, count: 4}, {name: small, deviceClassName: gpu}]}
        constraints: [{requests: [r, s/big], matchAttribute: a.com/numa}]
        config: [{requests: [s], opaque: {driver: d, parameters: {mode: fast}}}]
    status:
      allocation:
        devices:
          results: [{request: r, driver: d, pool: p, device: g0}]
          config: [{source: FromClass, opaque: {driver: d, parameters: {a: b}}}]
        nodeSelector: {nodeSelectorTerms: [{matchFields: [{key: metadata.name, operator: In, values: [n1]}]}]}
      reservedFor: [{apiGroup: a.com, resource: jobs, name: job, uid: u}]
      devices:
        - driver: d
          pool: p
          device: g0
          networkData: {interfaceName: eth0, ips: [192.0.2.1/24]}
          conditions: [{type: Ready, status: 'True', reason: Done, lastTransitionTime: '2020-01-01T00:00:00Z'}]
- path: /apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates
  object:
    metadata: {name: template}
    spec: {metadata: {labels: {a: b}}, spec: {devices: {requests: [{name: r, exactly: {deviceClassName: gpu}}]}}}
- path: /apis/storage.k8s.io/v1/storageclasses
  object:
    metadata: {name: fast}
    provisioner: csi.example.com
    parameters: {csi.storage.k8s.io/provisioner-secret-name: '${pvc.name}', csi.storage.k8s.io/provisioner-secret-namespace: default}
    reclaimPolicy: Retain
    mountOptions: [noatime]
    allowedTopologies: [{matchLabelExpressions: [{key: zone, values: [east]}]}]
- path: /apis/storage.k8s.io/v1/csidrivers
  object: {metadata: {name: csi.example.com}, spec: {attachRequired: false, fsGroupPolicy: File}}
- path: /api/v1/persistentvolumes
  object:
    metadata: {name: volume, labels: {zone: east}}
    spec:
      accessModes: [ReadWriteOnce]
      capacity: {storage: 1Gi}
      csi: {driver: csi.example.com, volumeHandle: h, volumeAttributes: {a: b}}
      nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: cores, operator: Gt, values: ['7']}]}]}}
- path: /api/v1/namespaces/default/persistentvolumeclaims
  object:
    metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 500Mi}}
      selector: {matchExpressions: [{key: zone, operator: In, values: [east]}]}
- path: /apis/snapshot.storage.k8s.io/v1/volumesnapshotclasses
  object: {metadata: {name: snapshots}, driver: csi.example.com, deletionPolicy: Retain}
- path: /apis/snapshot.storage.k8s.io/v1/namespaces/default/volumesnapshots
  object: {metadata: {name: before}, spec: {source: {persistentVolumeClaimName: data}, volumeSnapshotClassName: snapshots}}
- path: /apis/snapshot.storage.k8s.io/v1/volumesnapshotcontents
  object:
    metadata: {name: content}
    spec:
      driver: csi.example.com
      deletionPolicy: Retain
      source: {snapshotHandle: h}
      volumeSnapshotRef: {name: other, namespace: default}
