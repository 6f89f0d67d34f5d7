//! The request that `fit` counts: from flags, or from a manifest.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use serde_json::{Value, json};
use tessera_allocator::requests::{one_of, request, share, slice, whole};
use tessera_api::names::{CLASS_VFIO, CLASS_VGPU, DRIVER};
use tessera_api::quantity::Quantity;

use super::candidate::Candidate;
use crate::cluster::Cluster;
use crate::manifests;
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
    /// Only GPUs whose product name has this in it, or one of several parts with commas between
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

/// CEL that matches the product names that contain any of the parts of `--model`. It is empty if there is no part.
fn model_expression(model: &str) -> String {
    let product = format!("device.attributes['{DRIVER}'].productName.lowerAscii().replace(' ', '-')");
    let mut conditions = Vec::new();
    // An empty part would match every model. The flag takes more than `Models` does, such as a dot.
    for part in model.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let quoted = json!(Vec::from_iter(part.split_whitespace()).join("-").to_lowercase());
        conditions.push(format!("{product}.contains({quoted})"));
    }
    conditions.join(" || ")
}

/// What the size argument and the flags ask for.
enum Wanted {
    Share { memory: String },
    Slice { profile: String },
    Vgpu { type_name: String },
    Whole { number: u32 },
    Passthrough,
}

impl Wanted {
    /// Whatever is no other kind of size is taken for a share's memory, and checked as that.
    fn of_size(size: &str) -> Wanted {
        let lower = size.to_lowercase();
        if let Ok(number) = lower.parse() {
            return Wanted::Whole { number };
        }
        match lower.as_str() {
            "gpu" | "whole" => Wanted::Whole { number: 1 },
            "vfio" => Wanted::Passthrough,
            profile if profile.contains("g.") => Wanted::Slice { profile: profile.into() },
            _ => Wanted::Share { memory: size.into() },
        }
    }
}

impl Request {
    /// The parser lets only one of these arguments through.
    fn wanted(&self) -> Wanted {
        if let Some(size) = &self.size {
            Wanted::of_size(size.trim())
        } else if let Some(memory) = &self.memory {
            Wanted::Share { memory: memory.clone() }
        } else if let Some(profile) = &self.mig {
            Wanted::Slice { profile: profile.to_lowercase() }
        } else if let Some(type_name) = &self.vgpu {
            Wanted::Vgpu { type_name: type_name.clone() }
        } else {
            Wanted::Whole { number: self.gpus.unwrap_or(1) }
        }
    }

    /// The request in words, and as the `devices` of a claim.
    fn devices(&self) -> anyhow::Result<(String, Value)> {
        let wanted = self.wanted();
        ensure!(
            self.compute.is_none() || matches!(wanted, Wanted::Share { .. }),
            "--compute goes with a share; give its memory too, such as 10Gi"
        );
        Ok(match wanted {
            Wanted::Share { memory } => {
                let fields = json!({"apiVersion": "tessera.dev/v1alpha1", "kind": "GpuShare", "memory": memory, "compute": self.compute});
                if tessera_api::config::parse("", &fields).is_err() {
                    bail!(
                        "{memory:.40} is not a size; use a number of GPUs, a MIG profile such as 1g.10gb, or a share such as 10Gi or 25%"
                    );
                }
                let compute = self.compute.map_or(String::new(), |percent| format!(" and {percent}% compute"));
                (format!("a share of {memory}{compute}"), share(fields, &[]))
            }
            Wanted::Slice { profile } => (format!("a {profile} slice"), slice(&profile)),
            Wanted::Vgpu { type_name } => {
                let selector = one_of("profile", &[type_name.to_uppercase()]);
                (format!("a {type_name} vGPU"), request(CLASS_VGPU, 1, &[&selector]))
            }
            Wanted::Whole { number } => {
                ensure!((1..=32).contains(&number), "{number} GPUs cannot be in one claim; use 1 to 32");
                (count(number as usize, "whole GPU"), whole(number))
            }
            Wanted::Passthrough => ("a GPU for passthrough".into(), request(CLASS_VFIO, 1, &[])),
        })
    }

    fn of_flags(&self, namespace: &str) -> anyhow::Result<Candidate> {
        let (name, mut devices) = self.devices()?;
        if let Some(model) = &self.model
            && let Some(selectors) = devices["requests"][0]["exactly"]["selectors"].as_array_mut()
        {
            let expression = model_expression(model);
            if !expression.is_empty() {
                selectors.push(json!({"cel": {"expression": expression}}));
            } else if model.contains(',') {
                // An empty value stays the same as none, for scripts that pass a variable.
                bail!("--model names no model; give one or more, such as h100 or a100,h100");
            }
        }
        let labels = self.selector.iter().map(|text| label(text)).collect::<anyhow::Result<Value>>()?;
        let requests = Value::from_iter(
            [("cpu", &self.cpu), ("memory", &self.ram)]
                .into_iter()
                .filter_map(|(name, amount)| Some((name, amount.clone()?))),
        );
        let spec =
            json!({"containers": [{"name": "main", "resources": {"requests": requests}}], "nodeSelector": labels});
        Candidate::around(name, namespace, spec, &json!({"spec": {"devices": devices}}))
    }

    /// One pod of the request, with its claims.
    pub async fn candidate(&self, cluster: &Cluster) -> anyhow::Result<Candidate> {
        let Some(path) = &self.filename else { return self.of_flags(&cluster.namespace) };
        let manifests = manifests::read(path)?;
        let candidate = Candidate::of_manifests(&manifests, &cluster.namespace, self.shared_replicas)?;
        let mut candidate = candidate.with_context(|| format!("{} has no pod, claim or template", path.display()))?;
        for (entry, source) in candidate.missing_claims()? {
            let claim = source.fetch(cluster, candidate.namespace()).await?;
            candidate.add_claim(&entry, &claim)?;
        }
        Ok(candidate)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        request: Request,
    }

    #[test]
    fn a_list_of_no_models_is_refused() {
        let error = Command::parse_from(["fit", "--model", " , "]).request.of_flags("default").err().unwrap();
        assert!(error.to_string().starts_with("--model names no model"), "{error}");
    }
}
