//! Generated storage: drivers, classes, volumes and claims, and the pods' volumes that use them.

use serde_json::{Value, json};

use super::dice::Dice;
use super::names::name;
use super::nodes::{self, HOST, Node, REGION, REGIONS, ZONE, ZONES};
use crate::cluster::text;
use crate::workloads::volumes::{affinity, volume};

const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";
const LATE: &str = "WaitForFirstConsumer";
const BETA_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";

#[derive(Default)]
pub struct Storage {
    seed: u64,
    /// Objects of `storage.k8s.io`, each with the path of its collection within that group.
    pub objects: Vec<(&'static str, Value)>,
    pub volumes: Vec<Value>,
    pub claims: Vec<Value>,
}

pub const DRIVERS: &str = "csidrivers";
pub const CSI_NODES: &str = "csinodes";
pub const CLASSES: &str = "storageclasses";
pub const CAPACITIES: &str = "namespaces/default/csistoragecapacities";
pub const ATTACHMENTS: &str = "volumeattachments";

pub fn class(name: &str, provisioner: &str, mode: &str) -> Value {
    json!({"metadata": {"name": name}, "provisioner": provisioner, "volumeBindingMode": mode})
}

pub fn claim_spec(class: &str, gibibytes: u32) -> Value {
    let requests = json!({"storage": format!("{gibibytes}Gi")});
    json!({"accessModes": ["ReadWriteOnce"], "storageClassName": class, "resources": {"requests": requests}})
}

fn inline_disk(dice: &mut Dice) -> Value {
    let read_only = dice.chance(40);
    dice.one(&[
        json!({"gcePersistentDisk": {"pdName": "disk", "readOnly": read_only}}),
        json!({"awsElasticBlockStore": {"volumeID": "disk", "readOnly": read_only}}),
        json!({"iscsi": {"targetPortal": "127.0.0.1", "iqn": "iqn.2026-01.com.example:disk", "lun": 0, "readOnly": read_only}}),
        json!({"rbd": {"monitors": ["127.0.0.1"], "image": "disk", "readOnly": read_only}}),
    ])
}

/// Gives the sources names, and leaves out one that repeats the one before.
fn named(mut sources: Vec<Value>) -> Value {
    sources.dedup();
    for (index, source) in sources.iter_mut().enumerate() {
        source["name"] = format!("volume-{index}").into();
    }
    sources.into()
}

impl Storage {
    pub fn generate(dice: &mut Dice, seed: u64, nodes: &[Node]) -> Storage {
        let mut storage = Storage { seed, ..Storage::default() };
        storage.add_drivers(dice, nodes);
        storage.add_classes(dice);
        for node in nodes {
            storage.add_capacity(dice, node);
            if dice.chance(15) {
                storage.add_leftover_attachment(node);
            }
        }
        for _ in 0..dice.between(6..=10) {
            storage.add_available_volume(dice, nodes);
        }
        storage
    }

    fn name(&self, what: &str) -> String {
        name(self.seed, what)
    }

    /// The driver `limited` can attach few volumes to a node, and `measured` reports its capacity.
    fn add_drivers(&mut self, dice: &mut Dice, nodes: &[Node]) {
        for (driver, measured) in [("limited", false), ("measured", true)] {
            let driver = json!({"metadata": {"name": self.name(driver)}, "spec": {"storageCapacity": measured}});
            self.objects.push((DRIVERS, driver));
        }
        for node in nodes {
            if dice.chance(85) {
                let limit = json!({"count": dice.one(&[None, Some(0), Some(1), Some(1), Some(2), Some(3)])});
                let drivers = json!([{"name": self.name("limited"), "nodeID": node.name, "allocatable": limit}]);
                self.objects.push((CSI_NODES, json!({"metadata": {"name": node.name}, "spec": {"drivers": drivers}})));
            }
        }
    }

    fn add_classes(&mut self, dice: &mut Dice) {
        let limited = self.name("limited");
        let mut zonal = class(&self.name("zonal"), &limited, LATE);
        let term = |dice: &mut Dice| json!({"matchLabelExpressions": [{"key": ZONE, "values": [dice.one(&ZONES)]}]});
        let mut terms = dice.several(1..=2, term);
        terms.dedup();
        zonal["allowedTopologies"] = terms.into();
        let classes = [
            zonal,
            class(&self.name("anywhere"), &limited, LATE),
            class(&self.name("immediate"), &limited, "Immediate"),
            class(&self.name("measured"), &self.name("measured"), LATE),
            class(&self.name("local"), NO_PROVISIONER, LATE),
        ];
        self.objects.extend(classes.map(|class| (CLASSES, class)));
    }

    fn add_capacity(&mut self, dice: &mut Dice, node: &Node) {
        let mut capacity = json!({
            "metadata": {"name": node.name},
            "storageClassName": self.name("measured"),
            "capacity": format!("{}Gi", dice.between(2..=12)),
        });
        if dice.chance(85) {
            capacity["nodeTopology"] = json!({"matchLabels": {HOST: node.name}});
        }
        if dice.chance(30) {
            capacity["maximumVolumeSize"] = format!("{}Gi", dice.between(2..=12)).into();
        }
        self.objects.push((CAPACITIES, capacity));
    }

    /// A volume that no pod uses, and that still counts against the node's limit.
    fn add_leftover_attachment(&mut self, node: &Node) {
        let volume = self.new_volume("", 1);
        let name = &volume["metadata"]["name"];
        let source = json!({"persistentVolumeName": name});
        let spec = json!({"attacher": self.name("limited"), "nodeName": node.name, "source": source});
        self.objects.push((ATTACHMENTS, json!({"metadata": {"name": name}, "spec": spec})));
        self.volumes.push(volume);
    }

    /// A volume of the driver `limited` that every node can reach.
    fn new_volume(&self, class: &str, gibibytes: u32) -> Value {
        let name = self.name(&format!("volume-{}", self.volumes.len()));
        let spec = json!({
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": class,
            "capacity": {"storage": format!("{gibibytes}Gi")},
            "csi": {"driver": self.name("limited"), "volumeHandle": name},
        });
        volume(&name, spec)
    }

    fn add_available_volume(&mut self, dice: &mut Dice, nodes: &[Node]) {
        let class = self.name(dice.one(&["local", "local", "local", "zonal"]));
        let mut volume = self.new_volume(&class, dice.between(2..=12));
        volume["metadata"]["labels"]["medium"] = dice.one(&["flash", "disk"]).into();
        volume["spec"]["nodeAffinity"] = if dice.chance(60) {
            affinity(HOST, &[nodes::any(dice, nodes)])
        } else {
            affinity(ZONE, &[dice.one(&ZONES)])
        };
        if dice.chance(30) {
            volume["spec"]["accessModes"] = json!(["ReadWriteOnce", "ReadWriteMany"]);
        }
        if dice.chance(10) {
            volume["spec"]["volumeMode"] = "Block".into();
        }
        if dice.chance(60) {
            volume["spec"]["csi"].take();
            volume["spec"]["local"] = json!({"path": "/mnt/disk"});
        }
        self.volumes.push(volume);
    }

    /// Returns a pod's source for the new claim.
    fn add_claim(&mut self, namespace: &str, spec: Value) -> Value {
        let name = self.name(&format!("claim-{}", self.claims.len()));
        self.claims.push(json!({"metadata": {"name": name, "namespace": namespace}, "spec": spec}));
        json!({"persistentVolumeClaim": {"claimName": name}})
    }

    fn add_bound_claim(&mut self, dice: &mut Dice, namespace: &str, nodes: &[Node]) -> Value {
        let mut volume = self.new_volume("", 1);
        let zones = dice.several(1..=2, |dice| dice.one(&ZONES));
        match dice.between(0..=8) {
            0 => volume["spec"]["nodeAffinity"] = affinity(HOST, &[nodes::any(dice, nodes)]),
            1 => volume["spec"]["nodeAffinity"] = affinity(ZONE, &zones),
            2 => volume["metadata"]["labels"][ZONE] = zones.join("__").into(),
            3 => volume["metadata"]["labels"][BETA_ZONE] = zones.join("__").into(),
            4 => volume["metadata"]["labels"][REGION] = dice.one(&REGIONS).into(),
            _ => {}
        }
        let modes = json!([dice.one(&["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"])]);
        let mut spec = claim_spec("", 1);
        spec["volumeName"] = volume["metadata"]["name"].clone();
        spec["accessModes"] = modes.clone();
        volume["spec"]["accessModes"] = modes;
        self.volumes.push(volume);
        self.add_claim(namespace, spec)
    }

    /// The spec of a claim that has no volume yet. There is no class named `missing`.
    fn unbound_spec(&self, dice: &mut Dice) -> Value {
        let class = if dice.chance(8) {
            dice.one(&["immediate", "immediate", "missing"])
        } else {
            dice.one(&["local", "local", "measured", "measured", "zonal", "anywhere"])
        };
        let mut spec = claim_spec(&self.name(class), dice.between(1..=8));
        if class == "local" && dice.chance(20) {
            spec["selector"] = json!({"matchLabels": {"medium": "flash"}});
        }
        if dice.chance(12) {
            spec["accessModes"] = json!([dice.one(&["ReadWriteMany", "ReadWriteOncePod"])]);
        }
        spec
    }

    /// A claim that an earlier pod names too, if the namespace has one.
    fn earlier_claim(&self, dice: &mut Dice, namespace: &str) -> Value {
        let here = self.claims.iter().filter(|claim| claim["metadata"]["namespace"] == namespace);
        let names = Vec::from_iter(here.map(|claim| text(&claim["metadata"]["name"])));
        if names.is_empty() {
            return json!({"emptyDir": {}});
        }
        json!({"persistentVolumeClaim": {"claimName": dice.one(&names)}})
    }

    fn source(&mut self, dice: &mut Dice, namespace: &str, nodes: &[Node]) -> Value {
        match dice.between(1..=100) {
            1..=22 => self.add_bound_claim(dice, namespace, nodes),
            23..=50 => self.add_claim(namespace, self.unbound_spec(dice)),
            51..=68 => self.earlier_claim(dice, namespace),
            69..=80 => json!({"ephemeral": {"volumeClaimTemplate": {"spec": self.unbound_spec(dice)}}}),
            81..=94 => inline_disk(dice),
            95..=97 => json!({"persistentVolumeClaim": {"claimName": "missing"}}),
            _ => json!({"emptyDir": {}}),
        }
    }

    /// The `volumes` of a pod that is offered. The claims that they need are added.
    pub fn volumes(&mut self, dice: &mut Dice, namespace: &str, nodes: &[Node]) -> Value {
        let most = dice.one(&[1, 2]);
        named(dice.several(1..=most, |dice| self.source(dice, namespace, nodes)))
    }

    /// The `volumes` of a pod that is bound already.
    pub fn volumes_in_use(&mut self, dice: &mut Dice, namespace: &str, nodes: &[Node]) -> Value {
        named(dice.several(1..=2, |dice| {
            if dice.chance(40) { self.add_bound_claim(dice, namespace, nodes) } else { inline_disk(dice) }
        }))
    }
}
