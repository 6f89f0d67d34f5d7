//! The users: the pods that they submit and delete, and the rules that those pods have.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::ResourceExt;
use serde_json::{Value, json};
use tessera_allocator::requests;
use tessera_api::names::{
    ANNOTATION_GANG_SIZE, ANNOTATION_MOVABLE, ANNOTATION_OPPORTUNISTIC, ANNOTATION_SAME, GATE, LABEL_GANG,
};
use tessera_scheduler::Key;

use crate::api;
use crate::fleet::{HOST, Machine, ZONE, ZONES};
use crate::objects::{OUTSIDE, gang_of, is_holder, node_of, spec};
use crate::world::{World, trace};

/// What one claim asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ask {
    Whole(u32),
    Slice(&'static str),
    /// In GiB.
    Share(u32),
}

/// What a pod needs of its node, beside GPUs and CPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    None,
    Zone(&'static str),
    HostPort,
    OnePerNode,
    SpreadOverZones,
    /// An extender of kube-scheduler refuses this zone, which Tessera cannot know.
    RefusedIn(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Gang {
    pub size: u32,
    pub in_one_zone: bool,
}

/// A workload, whose pods are all alike.
#[derive(Debug)]
pub struct App {
    pub name: String,
    pub namespace: String,
    pub gang: Option<Gang>,
    /// Whether its pods are made again.
    pub is_owned: bool,
    pub is_movable: bool,
    pub is_opportunistic: bool,
    pub asks: Vec<Ask>,
    pub cpus: u32,
    pub priority: i32,
    pub may_preempt: bool,
    /// How many of its pods its PodDisruptionBudget lets be evicted at a time.
    pub most_disrupted: Option<u32>,
    pub rule: Rule,
    /// Whether the user makes each pod's claims, rather than a template.
    pub names_its_claims: bool,
}

/// An app with the objects that its pods and claims are copies of.
struct Manifests {
    app: Rc<App>,
    pod: Pod,
    claims: Vec<ResourceClaim>,
}

#[derive(Default)]
pub struct Apps(RefCell<BTreeMap<String, Manifests>>);

impl Ask {
    fn random(world: &World) -> Ask {
        match world.number(1..=10) {
            1..=4 => Ask::Whole(*world.one_of(&[1, 1, 1, 1, 2, 2, 4, 8])),
            5..=7 => *world.one_of(&["1g.10gb", "1g.20gb", "2g.20gb", "3g.40gb", "4g.40gb"].map(Ask::Slice)),
            _ => Ask::Share(*world.one_of(&[4, 10, 24, 40])),
        }
    }

    pub fn devices_asked(self) -> u32 {
        if let Ask::Whole(count) = self { count } else { 1 }
    }

    fn devices(self) -> Value {
        match self {
            Ask::Whole(count) => requests::whole(count),
            Ask::Slice(profile) => requests::slice(profile),
            Ask::Share(gib) => requests::share(json!({"memory": format!("{gib}Gi")}), &[]),
        }
    }
}

impl App {
    /// Tessera cannot know that kube-scheduler refuses a zone, so a pod that evicts others or starts a gang has no such rule.
    pub fn random(world: &World, number: u32) -> App {
        let mut app = App::of_single_pods(world, number);
        if !world.teams.is_empty() && world.chance(80) {
            app.namespace = world.one_of(&world.teams).name.clone();
        }
        if matches!(app.rule, Rule::RefusedIn(_)) && (world.has_owners || !world.teams.is_empty()) {
            app.rule = Rule::None;
        }
        if world.has_owners && world.chance(40) && app.rule != Rule::SpreadOverZones {
            app.gang = Some(Gang { size: world.number(2..=5), in_one_zone: world.chance(25) });
            app.asks.truncate(1);
        }
        app.is_owned = app.gang.is_some() || (world.has_owners && world.chance(50));
        app.is_movable = app.is_owned && app.gang.is_none() && world.chance(40);
        // So that there are owners and guests enough.
        if world.has_loans && app.gang.is_none() && world.chance(60) {
            app.is_opportunistic = world.chance(50);
            app.names_its_claims &= !app.is_opportunistic;
            app.asks = vec![if app.is_opportunistic && world.chance(30) { Ask::Share(10) } else { Ask::Whole(1) }];
        }
        app
    }

    fn of_single_pods(world: &World, number: u32) -> App {
        let zone = *world.one_of(&ZONES);
        let rules = [Rule::Zone(zone), Rule::HostPort, Rule::OnePerNode, Rule::SpreadOverZones, Rule::RefusedIn(zone)];
        let app = App {
            name: format!("app{number}"),
            namespace: OUTSIDE.into(),
            gang: None,
            is_owned: false,
            is_movable: false,
            is_opportunistic: false,
            may_preempt: false,
            most_disrupted: world.chance(25).then(|| world.number(0..=2)),
            asks: (0..*world.one_of(&[1, 1, 1, 1, 2])).map(|_| Ask::random(world)).collect(),
            cpus: world.number(1..=6),
            priority: *world.one_of(&[0, 0, 0, 10, -10]),
            rule: if world.chance(50) { *world.one_of(&rules) } else { Rule::None },
            names_its_claims: world.chance(20),
        };
        if !world.chance(25) {
            return app;
        }
        // kube-scheduler preempts nothing here, so such a pod needs only GPUs.
        let rule = *world.one_of(&[Rule::None, Rule::None, Rule::Zone(zone)]);
        App { may_preempt: true, priority: *world.one_of(&[10, 20, 30]), cpus: 0, rule, ..app }
    }

    /// The app whose pod takes all of one node.
    pub fn filling(machine: &Machine) -> App {
        App {
            name: format!("all-of-{}", machine.name),
            namespace: OUTSIDE.into(),
            gang: None,
            is_owned: false,
            is_movable: false,
            is_opportunistic: false,
            asks: vec![Ask::Whole(machine.gpus.gpus.len() as u32)],
            cpus: machine.cpus,
            // The largest go first, so that each finds a node of its own size.
            priority: (machine.gpus.gpus.len() as u32 * 1000 + machine.cpus) as i32,
            may_preempt: false,
            most_disrupted: None,
            rule: Rule::None,
            names_its_claims: false,
        }
    }

    fn pod(&self) -> Pod {
        let own = json!({"matchLabels": {"app": self.name}});
        let entries = (0..self.asks.len()).map(|entry| json!({"name": format!("gpu{entry}")}));
        let mut spec = json!({
            "priority": self.priority,
            "preemptionPolicy": if self.may_preempt { "PreemptLowerPriority" } else { "Never" },
            "containers": [{"name": "main", "resources": {"requests": {"cpu": self.cpus.to_string()}}}],
            "resourceClaims": Value::from_iter(entries),
        });
        match self.rule {
            Rule::None | Rule::RefusedIn(_) => {}
            Rule::Zone(zone) => spec["nodeSelector"] = json!({ZONE: zone}),
            Rule::HostPort => spec["containers"][0]["ports"] = json!([{"containerPort": 80, "hostPort": 80}]),
            Rule::OnePerNode => {
                let terms = json!([{"topologyKey": HOST, "labelSelector": own}]);
                spec["affinity"] =
                    json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
            }
            Rule::SpreadOverZones => {
                spec["topologySpreadConstraints"] = json!([
                    {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own},
                ]);
            }
        }
        let mut metadata = json!({"namespace": self.namespace, "labels": {"app": self.name}});
        if self.is_owned {
            let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": self.name, "uid": self.name, "controller": true});
            metadata["ownerReferences"] = json!([owner]);
        }
        if self.is_movable {
            metadata["annotations"][ANNOTATION_MOVABLE] = "true".into();
        }
        if self.is_opportunistic {
            metadata["annotations"][ANNOTATION_OPPORTUNISTIC] = "suspend".into();
        }
        if let Some(gang) = self.gang {
            metadata["annotations"][ANNOTATION_GANG_SIZE] = gang.size.to_string().into();
            if gang.in_one_zone {
                metadata["annotations"][ANNOTATION_SAME] = ZONE.into();
            }
        }
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).expect("a pod")
    }

    pub fn may_borrow(&self, world: &World) -> bool {
        self.is_opportunistic && crate::lending::has_consent(world, &self.namespace)
    }

    /// kube-scheduler's filters, given the app and the node of each bound pod.
    pub fn may_run_on(&self, world: &World, machine: &Machine, bound: &[(Rc<App>, &Machine)]) -> bool {
        let beside = || bound.iter().filter(|(_, other)| other.name == machine.name).map(|(app, _)| app);
        let in_zone =
            |zone: &str| bound.iter().filter(|(app, node)| app.name == self.name && node.zone == zone).count();
        let node = world.api.nodes.get(&machine.key()).expect("a node stays");
        let passes_its_rule = match self.rule {
            Rule::None => true,
            Rule::Zone(zone) => machine.zone == zone,
            Rule::RefusedIn(zone) => machine.zone != zone,
            Rule::HostPort => beside().all(|app| app.rule != Rule::HostPort),
            Rule::OnePerNode => beside().all(|app| app.name != self.name),
            Rule::SpreadOverZones => ZONES.iter().all(|zone| in_zone(machine.zone) <= in_zone(zone)),
        };
        passes_its_rule
            && node.spec.as_ref().is_none_or(|spec| spec.unschedulable != Some(true))
            && beside().map(|app| app.cpus).sum::<u32>() + self.cpus <= machine.cpus
    }
}

impl Apps {
    pub fn add(&self, app: App) -> Rc<App> {
        let metadata = json!({"namespace": app.namespace, "labels": {"app": app.name}});
        let claim = |ask: &Ask| json!({"metadata": metadata, "spec": {"devices": ask.devices()}});
        let claims = app.asks.iter().map(|ask| serde_json::from_value(claim(ask)).expect("a claim")).collect();
        let manifests = Manifests { pod: app.pod(), claims, app: Rc::new(app) };
        let app = manifests.app.clone();
        self.0.borrow_mut().insert(app.name.clone(), manifests);
        app
    }

    pub fn of(&self, pod: &Pod) -> Rc<App> {
        self.0.borrow()[&pod.labels()["app"]].app.clone()
    }

    pub fn of_claim(&self, claim: &ResourceClaim) -> Rc<App> {
        self.0.borrow()[&claim.labels()["app"]].app.clone()
    }

    /// A new claim for one of an app's requests.
    pub fn claim(&self, world: &World, app: &App, entry: usize, name: &str) -> ResourceClaim {
        world.checker.count(|tally| tally.claims += 1);
        let mut claim = self.0.borrow()[&app.name].claims[entry].clone();
        claim.metadata.name = Some(name.into());
        claim
    }
}

/// The app and the node of each bound pod.
pub fn bound_pods(world: &World) -> Vec<(Rc<App>, &Machine)> {
    let pods = world.api.pods.all();
    pods.iter().filter_map(|pod| Some((world.apps.of(pod), world.machine(node_of(pod)?)))).collect()
}

/// Creates a pod, unless there is one of that name, or the claims of the last one are still being deleted.
pub fn submit(world: &World, app: &App, name: &str) {
    let key = Key::new(&app.namespace, name);
    let mut claims = (0..app.asks.len())
        .filter_map(|entry| world.api.claims.get(&Key::new(&app.namespace, &format!("{name}-{entry}"))));
    if world.api.pods.get(&key).is_some() || claims.any(|claim| claim.metadata.deletion_timestamp.is_some()) {
        return;
    }
    let mut pod = world.apps.0.borrow()[&app.name].pod.clone();
    pod.metadata.name = Some(name.into());
    if app.gang.is_some() {
        pod.labels_mut().insert(LABEL_GANG.into(), gang_of(name).into());
    }
    pod.metadata.creation_timestamp = Some(world.clock.time());
    for (entry, reference) in pod.spec.get_or_insert_default().resource_claims.iter_mut().flatten().enumerate() {
        if !app.names_its_claims {
            reference.resource_claim_template_name = Some(format!("{}-{entry}", app.name));
            continue;
        }
        // The claim of an earlier pod of this name is used again.
        let claim = format!("{name}-{entry}");
        if world.api.claims.get(&Key::new(&app.namespace, &claim)).is_none() {
            world.api.claims.put(world, world.apps.claim(world, app, entry, &claim));
        }
        reference.resource_claim_name = Some(claim);
    }
    if world.replicas.wants_gate(world, &pod) {
        pod.spec.get_or_insert_default().scheduling_gates = Some(vec![PodSchedulingGate { name: GATE.into() }]);
    }
    trace!(world, "{key} is created: {app:?}, gates {:?}", spec(&pod).scheduling_gates);
    world.api.pods.put(world, pod);
}

/// Deletes the claims that users made and that no pod names.
pub fn delete_unused_claims(world: &World) {
    for claim in world.api.claims.all() {
        let key = Key::of(&claim.metadata);
        let pod = key.name().rsplit_once('-').and_then(|(pod, _)| world.api.pods.get(&Key::new(key.namespace(), pod)));
        if !is_holder(&claim) && claim.owner_references().is_empty() && pod.is_none() {
            api::delete_claim(world, &key);
        }
    }
}
