//! The request that `fit` counts: from flags, or from a manifest.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use clap::Args;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::resource::v1::{ResourceClaim, ResourceClaimTemplate};
use serde_json::{Value, json};
use tessera_allocator::pod::{NodeRules, Resources};
use tessera_allocator::requests::{one_of, request, share, slice, translated, whole};
use tessera_allocator::{Catalog, Demand};
use tessera_api::legacy::{self, Ask};
use tessera_api::names::{CLASS_VFIO, CLASS_VGPU, DRIVER};
use tessera_api::quantity::Quantity;

use crate::cluster::{Cluster, checked, said};
use crate::manifests::{self, Manifest, with_quantities_as_text};
use crate::output::count;

#[derive(Args)]
#[command(group = clap::ArgGroup::new("what").args(["size", "filename", "gpus", "mig", "memory", "vgpu"]))]
pub struct Request {
    /// A number of whole GPUs, a MIG profile such as 1g.10gb, a share such as 10Gi or 25%, or vfio. One GPU by default
    size: Option<String>,
    /// A manifest with a pod, a workload, a claim or a template
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["compute", "cpu", "ram", "model", "selector"])]
    filename: Option<PathBuf>,
    /// This many whole GPUs
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// A MIG slice of this profile
    #[arg(long, value_name = "PROFILE")]
    mig: Option<String>,
    /// A share with this much GPU memory
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// A vGPU of this type
    #[arg(long, value_name = "TYPE")]
    vgpu: Option<String>,
    /// The share's percentage of compute
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(1..=100))]
    compute: Option<u32>,
    /// Only GPUs whose product name has this in it
    #[arg(long)]
    model: Option<String>,
    /// The CPUs that each pod requests
    #[arg(long, value_parser = quantity)]
    cpu: Option<String>,
    /// The memory that each pod requests of its node
    #[arg(long, value_parser = quantity)]
    ram: Option<String>,
    /// Only nodes with these labels
    #[arg(short = 'l', long, value_name = "KEY=VALUE", value_delimiter = ',')]
    selector: Vec<String>,
    /// The Helm value translation.sharedReplicas, for a manifest that asks for nvidia.com/gpu.shared
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..=48))]
    shared_replicas: u32,
}

/// A selector's `KEY=VALUE` or `KEY==VALUE`.
fn label(text: &str) -> anyhow::Result<(&str, &str)> {
    let pair = text.split_once("==").or(text.split_once('=')).filter(|(key, _)| !key.ends_with('!'));
    let (key, value) = pair.context("--selector: use KEY=VALUE; for other rules, pass a manifest with -f")?;
    Ok((key.trim(), value.trim()))
}

fn quantity(text: &str) -> Result<String, String> {
    text.parse::<Quantity>().map(|_| text.into()).map_err(|_| "use a quantity such as 2, 500m or 16Gi".into())
}

fn tolerant() -> Value {
    json!({"key": legacy::GPU, "operator": "Exists"})
}

impl Request {
    fn devices(&self) -> anyhow::Result<(String, Value)> {
        let size = self.size.as_ref().map(|it| it.trim().to_owned());
        let lower = size.as_deref().unwrap_or("1").to_lowercase();
        let profile = self.mig.clone().or(Some(lower.clone()).filter(|it| it.contains("g.")));
        let number = self.gpus.or(lower.parse().ok()).or(["gpu", "whole"].contains(&&*lower).then_some(1));
        let memory = self.memory.clone().or(size.filter(|_| profile.is_none() && number.is_none() && lower != "vfio"));
        ensure!(
            self.compute.is_none() || memory.is_some(),
            "--compute goes with a share; give its memory too, such as 10Gi"
        );
        Ok(match (memory, profile, &self.vgpu, number) {
            (Some(memory), ..) => {
                let fields = json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuShare", "memory": memory, "compute": self.compute});
                if tessera_api::config::parse("", &fields).is_err() {
                    bail!(
                        "{memory:.40} is not a size; use a number of GPUs, a MIG profile such as 1g.10gb, or a share such as 10Gi or 25%"
                    );
                }
                let compute = self.compute.map_or(String::new(), |it| format!(" and {it}% compute"));
                (format!("a share of {memory}{compute}"), share(fields, &[]))
            }
            (_, Some(profile), ..) => (format!("a {} slice", profile.to_lowercase()), slice(&profile.to_lowercase())),
            (_, _, Some(name), _) => {
                (format!("a {name} vGPU"), request(CLASS_VGPU, 1, &[&one_of("profile", &[name.to_uppercase()])]))
            }
            (.., Some(number)) => {
                ensure!((1..=32).contains(&number), "{number} GPUs cannot be in one claim; use 1 to 32");
                (count(number as usize, "whole GPU"), whole(number))
            }
            _ => ("a GPU for passthrough".into(), request(CLASS_VFIO, 1, &[])),
        })
    }

    fn of_flags(&self) -> anyhow::Result<(String, Value, Vec<Value>)> {
        let (name, mut devices) = self.devices()?;
        if let (Some(model), Some(selectors)) =
            (&self.model, devices["requests"][0]["exactly"]["selectors"].as_array_mut())
        {
            let expression = format!(
                "device.attributes['{DRIVER}'].productName.lowerAscii().contains({})",
                json!(model.to_lowercase())
            );
            selectors.push(json!({"cel": {"expression": expression}}));
        }
        let labels = self.selector.iter().map(|it| label(it)).collect::<anyhow::Result<Value>>()?;
        let requests = Value::from_iter(
            [("cpu", &self.cpu), ("memory", &self.ram)].into_iter().filter_map(|(name, it)| Some((name, it.clone()?))),
        );
        let spec = json!({"containers": [{"name": "main", "resources": {"requests": requests}}], "nodeSelector": labels, "tolerations": [tolerant()]});
        Ok((name, json!({"spec": spec}), vec![devices]))
    }

    /// The request in words, and what one pod of it asks of a node.
    pub async fn demand(&self, cluster: &Cluster, catalog: &mut Catalog) -> anyhow::Result<(String, Demand)> {
        let (name, pod, claims) = match &self.filename {
            Some(path) => of_file(cluster, path, self.shared_replicas).await?,
            None => self.of_flags()?,
        };
        let pod: Pod = serde_json::from_value(pod)?;
        let (spec, needs) = (
            pod.spec.unwrap_or_default(),
            claims.iter().map(|it| catalog.need(&it.to_string(), None)).collect::<Result<_, _>>(),
        );
        let needs = needs.with_context(|| format!("a claim of {name}"))?;
        Ok((
            name,
            Demand { needs, resources: Resources::of_pod(&spec), rules: Arc::new(NodeRules::of(&pod.metadata, &spec)) },
        ))
    }
}

fn devices_of(object: &Value) -> Value {
    let claim = if object["kind"] == "ResourceClaimTemplate" { &object["spec"] } else { object };
    with_quantities_as_text(claim["spec"]["devices"].clone())
}

/// The file's first pod with its claims, or else its first claim. Claims that it does not have come from the cluster.
async fn of_file(cluster: &Cluster, path: &Path, replicas: u32) -> anyhow::Result<(String, Value, Vec<Value>)> {
    let all = manifests::read(path)?;
    let title = |it: &Manifest| format!("{}/{}", it.kind(), it.name());
    let Some((owner, pod)) = all.iter().find_map(|it| Some((it, it.pods().first()?.1))) else {
        let claim = all
            .iter()
            .find(|it| it.kind().starts_with("ResourceClaim"))
            .with_context(|| format!("{} has no pod, claim or template", path.display()))?;
        return Ok((
            title(claim),
            json!({"spec": {"containers": [], "tolerations": [tolerant()]}}),
            vec![devices_of(&claim.object)],
        ));
    };
    let mut pod: Pod = serde_json::from_value(with_quantities_as_text(
        json!({"metadata": pod.get("metadata").unwrap_or(&json!({})), "spec": pod["spec"]}),
    ))?;
    let spec = pod.spec.get_or_insert_default();
    let (mut rewritten, mut claims) = (json!(spec), Vec::new());
    legacy::plan("spec", spec, replicas)?.rewrite(&mut rewritten);
    *spec = serde_json::from_value(rewritten)?;
    // The API server takes a limit for the request where there is none.
    for it in
        spec.containers.iter_mut().chain(spec.init_containers.iter_mut().flatten()).flat_map(|it| &mut it.resources)
    {
        it.requests = Some(
            it.limits
                .iter()
                .chain(&it.requests)
                .flatten()
                .map(|(name, amount)| (name.clone(), amount.clone()))
                .collect(),
        );
    }
    let namespace =
        checked("metadata.namespace", owner.object["metadata"]["namespace"].as_str().unwrap_or(&cluster.namespace))?;
    for entry in spec.resource_claims.iter().flatten() {
        let kind = if entry.resource_claim_name.is_some() { "ResourceClaim" } else { "ResourceClaimTemplate" };
        let name = checked(
            "spec.resourceClaims",
            entry.resource_claim_name.as_ref().or(entry.resource_claim_template_name.as_ref()).map_or("", |it| it),
        )?;
        if let Some(ask) = entry.resource_claim_template_name.as_deref().and_then(Ask::of_template) {
            claims.push(translated(&ask));
            continue;
        }
        claims.push(devices_of(&match all.iter().find(|it| it.kind() == kind && it.name() == name) {
            Some(it) => it.object.clone(),
            None if kind == "ResourceClaim" => {
                json!(cluster.within::<ResourceClaim>(namespace).get(name).await.map_err(said)?)
            }
            None => json!(cluster.within::<ResourceClaimTemplate>(namespace).get(name).await.map_err(said)?),
        }));
    }
    ensure!(!claims.is_empty(), "{} asks for no GPU", title(owner));
    Ok((title(owner), json!(pod), claims))
}
