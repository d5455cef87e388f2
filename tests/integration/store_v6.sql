-- A store of format version 6, with every field that it adds in use. Every later release must open it: never edit it.
PRAGMA application_id = 0x6e706c67;
PRAGMA user_version = 6;
CREATE TABLE grants (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE holds (
    resource TEXT NOT NULL,
    device TEXT NOT NULL,
    holder TEXT NOT NULL REFERENCES grants ON DELETE CASCADE,
    PRIMARY KEY (resource, device)
) STRICT, WITHOUT ROWID;
CREATE INDEX holds_by_holder ON holds (holder);
CREATE TABLE resources (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;
CREATE TABLE objects (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE mounts (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE hooks (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE claims (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE cluster (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
CREATE TABLE commits (latest INTEGER NOT NULL, previous INTEGER NOT NULL) STRICT;
CREATE TABLE api (name TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;

INSERT INTO commits VALUES (-2, 1);

INSERT INTO api VALUES ('resourceslices/ours', '{"metadata":{"name":"ours","uid":"cb373b91-9769-4425-845a-0e83b12ad09a",
  "creationTimestamp":"2026-12-31T02:48:07Z","generation":1,"resourceVersion":"1798685287863673"},
  "spec":{"driver":"gpu.example.com","pool":{"name":"rack","generation":1,"resourceSliceCount":1},"nodeName":"n1","devices":[{"name":"g0","attributes":{"index":{"int":0},"model":{"string":"A1"}},"capacity":{"memory":{"value":"8Gi"}}},
  {"name":"g1","attributes":{"index":{"int":1},"model":{"string":"A1"}},"capacity":{"memory":{"value":"16Gi"}}},
  {"name":"g2","attributes":{"index":{"int":2},"model":{"string":"A1"}},"capacity":{"memory":{"value":"24Gi"}}},
  {"name":"g3","attributes":{"index":{"int":3},"model":{"string":"A1"}},"capacity":{"memory":{"value":"32Gi"}}}]}}');

INSERT INTO api VALUES ('deviceclasses/gpu', '{"metadata":{"name":"gpu","uid":"23ebf5a3-0dc3-49b5-ae4f-9c3ea0644e9a",
  "creationTimestamp":"2026-12-31T02:48:07Z","generation":1,"resourceVersion":"1798685287863674"},
  "spec":{"selectors":[{"cel":{"expression":"device.driver == ''gpu.example.com''"}}],"extendedResourceName":"example.com/accelerator"}}');

INSERT INTO api VALUES ('resourceclaimtemplates/default/one', '{"metadata":{"name":"one","namespace":"default","uid":"ce7e261c-e5fd-45fb-bfb1-fe788842eab5",
  "creationTimestamp":"2026-12-31T02:48:07Z","resourceVersion":"1798685287863675"},
  "spec":{"metadata":{},
  "spec":{"devices":{"requests":[{"name":"r","exactly":{"deviceClassName":"gpu","allocationMode":"ExactCount","count":1}}]}}}}');

INSERT INTO api VALUES ('configmaps/default/note', '{"metadata":{"name":"note","namespace":"default","uid":"8921e940-25c5-4364-a306-a0c3d22bf571",
  "creationTimestamp":"2026-12-31T02:48:07Z","resourceVersion":"1798685287863676"},"data":{"text":"kept"}}');

INSERT INTO api VALUES ('resourceclaims/default/held-a8d3634d', '{"metadata":{"name":"held-a8d3634d","namespace":"default","annotations":{"n1.nodeplug.local/generated":"default/held-a8d3634d"},
  "finalizers":["n1.nodeplug.local/in-use","n1.nodeplug.local/allocated"],"uid":"bb366ca4-6a75-4652-a7a7-7489b114c459",
  "creationTimestamp":"2026-12-31T02:48:07Z","resourceVersion":"1798685287863678"},
  "spec":{"devices":{"requests":[{"name":"devices-1","exactly":{"deviceClassName":"gpu","selectors":[{"cel":{"expression":"device.attributes[''gpu.example.com''].index == 2"}}],"allocationMode":"ExactCount","count":1}}]}},
  "status":{"allocation":{"devices":{"results":[{"request":"devices-1","driver":"gpu.example.com","pool":"rack","device":"g2"}]},
  "nodeSelector":{"nodeSelectorTerms":[{"matchFields":[{"key":"metadata.name","operator":"In","values":["n1"]}]}]}},
  "reservedFor":[{"apiGroup":"nodeplug.local","resource":"grants","name":"n1/held","uid":"59ccf752-7c89-45d7-8a23-ede190a269c3"}]}}');

INSERT INTO api VALUES ('resourceclaims/default/held-c32fa16f', '{"metadata":{"name":"held-c32fa16f","namespace":"default","annotations":{"n1.nodeplug.local/generated":"default/held-c32fa16f"},
  "finalizers":["n1.nodeplug.local/in-use","n1.nodeplug.local/allocated"],"uid":"d1e5b897-f33c-478c-9546-2473fb6ceea3",
  "creationTimestamp":"2026-12-31T02:48:07Z","resourceVersion":"1798685287863680"},
  "spec":{"devices":{"requests":[{"name":"r","exactly":{"deviceClassName":"gpu","allocationMode":"ExactCount","count":1}}]}},
  "status":{"allocation":{"devices":{"results":[{"request":"r","driver":"gpu.example.com","pool":"rack","device":"g0"}]},
  "nodeSelector":{"nodeSelectorTerms":[{"matchFields":[{"key":"metadata.name","operator":"In","values":["n1"]}]}]}},
  "reservedFor":[{"apiGroup":"nodeplug.local","resource":"grants","name":"n1/held","uid":"59ccf752-7c89-45d7-8a23-ede190a269c3"}]}}');

INSERT INTO claims VALUES ('default/held-a8d3634d', '{"claim":{"key":{"namespace":"default","name":"held-a8d3634d"},"uid":"bb366ca4-6a75-4652-a7a7-7489b114c459","devices":[{"driver":"gpu.example.com","pool":"rack","device":"g2"}]},
  "users":["59ccf752-7c89-45d7-8a23-ede190a269c3"],"boot":"THIS_BOOT",
  "prepared":{"gpu.example.com":[{"id":{"driver":"gpu.example.com","pool":"rack","device":"g2"},"cdiNames":["gpu.example.com/cbb366ca4-6a75-4652-a7a7-7489b114c459=g2"],"shareId":null}]}}');

INSERT INTO claims VALUES ('default/held-c32fa16f', '{"claim":{"key":{"namespace":"default","name":"held-c32fa16f"},"uid":"d1e5b897-f33c-478c-9546-2473fb6ceea3","devices":[{"driver":"gpu.example.com","pool":"rack","device":"g0"}]},
  "users":["59ccf752-7c89-45d7-8a23-ede190a269c3"],"boot":"THIS_BOOT",
  "prepared":{"gpu.example.com":[{"id":{"driver":"gpu.example.com","pool":"rack","device":"g0"},"cdiNames":["gpu.example.com/cd1e5b897-f33c-478c-9546-2473fb6ceea3=g0"],"shareId":null}]}}');

INSERT INTO grants VALUES ('held', '{"name":"held","id":8050342855959430402,"phase":"Held","user":{"uid":OUR_UID,"name":"root"},"standing":false,"acquired":"2026-12-31T02:48:07.941Z",
  "wants":{"devices":{"gpu":{"count":0,"ids":[],"narrowed":[{"count":1,"selectors":["device.attributes[''gpu.example.com''].index == 2"]}]}},"volumes":{"mounts":{},"group":null},"claims":[],
  "templates":[{"namespace":"default","name":"one"}]},
  "parts":[{"kind":"Claims","consumer":{"uid":"59ccf752-7c89-45d7-8a23-ede190a269c3","name":"held"},
  "wants":[{"namespace":"default","name":"held-a8d3634d"},{"namespace":"default","name":"held-c32fa16f"}],
  "generated":[{"key":{"namespace":"default","name":"held-a8d3634d"},
  "recipe":{"Class":{"resource":"gpu","class":"gpu","requests":[{"count":1,"selectors":["device.attributes[''gpu.example.com''].index == 2"]}]}}},
  {"key":{"namespace":"default","name":"held-c32fa16f"},
  "recipe":{"Template":{"namespace":"default","name":"one"}}}],
  "reserved":[{"key":{"namespace":"default","name":"held-a8d3634d"},"uid":"bb366ca4-6a75-4652-a7a7-7489b114c459","devices":[{"driver":"gpu.example.com","pool":"rack","device":"g2"}]},
  {"key":{"namespace":"default","name":"held-c32fa16f"},"uid":"d1e5b897-f33c-478c-9546-2473fb6ceea3","devices":[{"driver":"gpu.example.com","pool":"rack","device":"g0"}]}],
  "prepared":[[{"id":{"driver":"gpu.example.com","pool":"rack","device":"g2"},"cdiNames":["gpu.example.com/cbb366ca4-6a75-4652-a7a7-7489b114c459=g2"],"shareId":null}],
  [{"id":{"driver":"gpu.example.com","pool":"rack","device":"g0"},"cdiNames":["gpu.example.com/cd1e5b897-f33c-478c-9546-2473fb6ceea3=g0"],"shareId":null}]]}],"boot":"THIS_BOOT","command":null,"job":null,"containers":[],"dues":null}');
