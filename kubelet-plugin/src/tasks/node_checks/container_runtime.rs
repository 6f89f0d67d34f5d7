//! Whether the container runtime applies CDI specs, and whether it gives GPUs to pods that have no claim.
//!
//! containerd is asked for the configuration that it runs with. CRI-O does not tell, so its files are read.

use std::path::{Path, PathBuf};
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use serde_json::Value;
use tessera_api::gpunode::Check;

use crate::host::driver::on_node;
use crate::settings::{Host, Settings};
use crate::state::check_results::CHECK_CDI;
use crate::storage::names_in;

mod cri {
    tonic::include_proto!("runtime.v1");
}

const CHECK_ISOLATION: &str = "isolation";
/// A node with one of the first three may also have the last, for Docker.
const CONTAINERD: [&str; 4] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/var/snap/microk8s/common/run/containerd.sock",
    "/run/containerd/containerd.sock",
];
const TOOLKIT_CONFIGS: [&str; 2] = [
    "/usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml",
    "/etc/nvidia-container-runtime/config.toml",
];
const OBEYS_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";

#[derive(Debug, Default, PartialEq)]
struct Runtime {
    cdi_off: bool,
    /// The default folders if empty.
    spec_dirs: Vec<String>,
    nvidia: Option<NvidiaHandler>,
}

/// The runtime handler that is NVIDIA's container runtime.
#[derive(Debug, PartialEq)]
struct NvidiaHandler {
    name: String,
    is_default: bool,
}

fn of_containerd(config: &Value) -> Runtime {
    let is_nvidias =
        |handler: &Value| handler["options"]["BinaryName"].as_str().is_some_and(|path| path.contains("nvidia"));
    let handlers =
        config["containerd"]["runtimes"].as_object().into_iter().flatten().filter(|(_, handler)| is_nvidias(handler));
    let nvidia = handlers.map(|(name, _)| NvidiaHandler {
        name: name.clone(),
        is_default: config["containerd"]["defaultRuntimeName"] == **name,
    });
    Runtime {
        cdi_off: config["enableCDI"] == false,
        spec_dirs: serde_json::from_value(config["cdiSpecDirs"].clone()).unwrap_or_default(),
        nvidia: nvidia.max_by_key(|handler| handler.is_default),
    }
}

/// What follows the last assignment to `key` in TOML text, up to the end of the file.
fn setting(text: &str, key: &str) -> Option<String> {
    let lines = Vec::from_iter(text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()));
    let at = lines.iter().rposition(|line| line.split_once('=').is_some_and(|(name, _)| name.trim() == key))?;
    Some(lines[at..].join("\n").split_once('=')?.1.trim_start().into())
}

fn of_crio(text: &str) -> Runtime {
    let list = setting(text, "cdi_spec_dirs").unwrap_or_default();
    let is_default = setting(text, "default_runtime").is_some_and(|value| value.starts_with("\"nvidia"));
    let has_nvidia = is_default || text.contains("[crio.runtime.runtimes.nvidia]");
    let within_brackets = list.split(']').next().unwrap_or_default();
    let quoted_words = within_brackets.split('"').skip(1).step_by(2);
    Runtime {
        cdi_off: false,
        spec_dirs: quoted_words.map(String::from).collect(),
        nvidia: if has_nvidia { Some(NvidiaHandler { name: "nvidia".into(), is_default }) } else { None },
    }
}

fn check_cdi(name: &str, runtime: &Runtime, cdi_dir: &Path) -> Check {
    let normal =
        |path: &Path| path.strip_prefix("/var").or(path.strip_prefix("/")).map(PathBuf::from).unwrap_or_default();
    let reads_our_folder =
        runtime.spec_dirs.is_empty() || runtime.spec_dirs.iter().any(|dir| normal(dir.as_ref()) == normal(cdi_dir));
    if runtime.cdi_off {
        let fix = "set enable_cdi = true in the CRI section of containerd's config.toml, and restart containerd";
        Check::error(CHECK_CDI, format!("{name} has CDI off, so containers would start without their GPUs"), fix)
    } else if !reads_our_folder {
        let message =
            format!("{name} reads CDI specs from {}, not from {}", runtime.spec_dirs.join(", "), cdi_dir.display());
        Check::error(
            CHECK_CDI,
            message,
            "set the Helm value kubeletPlugin.cdiDir to one of those, or add it to cdi_spec_dirs",
        )
    } else {
        Check::ok(CHECK_CDI, format!("{name} applies the CDI specs in {}", cdi_dir.display()))
    }
}

/// `toolkit` is the text of the config file of NVIDIA's container runtime.
fn check_isolation(runtime: &Runtime, toolkit: &str) -> Check {
    let ignores_variable = setting(toolkit, OBEYS_VARIABLE).is_some_and(|value| value.starts_with("false"));
    match &runtime.nvidia {
        Some(NvidiaHandler { name: handler, is_default }) if !ignores_variable => {
            let pods = if *is_default {
                "any pod".into()
            } else {
                format!("a pod whose RuntimeClass has the handler {handler}")
            };
            let fix = format!(
                "set {OBEYS_VARIABLE} = false in the NVIDIA container runtime's config.toml, or remove that runtime"
            );
            Check::warning(
                CHECK_ISOLATION,
                format!("{pods} can take GPUs with no claim, through NVIDIA_VISIBLE_DEVICES"),
                fix,
            )
        }
        _ => Check::ok(CHECK_ISOLATION, "NVIDIA_VISIBLE_DEVICES gives no pod a GPU"),
    }
}

fn judge(name: &str, runtime: &Runtime, cdi_dir: &Path, toolkit: &str) -> Vec<Check> {
    vec![check_cdi(name, runtime, cdi_dir), check_isolation(runtime, toolkit)]
}

fn read_on_node(host: &Host, path: &str) -> Option<String> {
    std::fs::read_to_string(on_node(host, path)?).ok()
}

/// CRI-O's config files as one text, in the order in which it reads them.
fn crio_config(host: &Host) -> String {
    let drop_ins = on_node(host, "/etc/crio/crio.conf.d").map(|folder| names_in(&folder)).unwrap_or_default();
    let mut texts = Vec::from_iter(read_on_node(host, "/etc/crio/crio.conf"));
    for name in drop_ins {
        texts.extend(read_on_node(host, &format!("/etc/crio/crio.conf.d/{name}")));
    }
    texts.join("\n")
}

async fn containerd_config(socket: &Path) -> Option<Value> {
    let address = format!("unix://{}", socket.display());
    let mut client = cri::runtime_service_client::RuntimeServiceClient::connect(address).await.ok()?;
    let status = client.status(cri::StatusRequest { verbose: true }).await.ok()?.into_inner();
    serde_json::from_str(status.info.get("config")?).ok()
}

async fn ask_containerd(host: &Host) -> Option<Runtime> {
    for socket in CONTAINERD.iter().filter_map(|path| on_node(host, path)) {
        if let Ok(Some(config)) = tokio::time::timeout(Duration::from_secs(3), containerd_config(&socket)).await {
            return Some(of_containerd(&config));
        }
    }
    None
}

/// The error is the finding for a runtime that does not answer.
pub async fn check(settings: &Settings, node: &Node) -> Result<Vec<Check>, Check> {
    let host = &settings.host;
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let name = info.map(|info| info.container_runtime_version.replace("://", " ")).unwrap_or_default();
    let runtime =
        if name.starts_with("cri-o") { Some(of_crio(&crio_config(host))) } else { ask_containerd(host).await };
    let Some(runtime) = runtime else {
        return Err(Check::warning(
            CHECK_CDI,
            format!("{name} did not say whether it applies CDI specs"),
            "try it with `kubectl gpu doctor --smoke`",
        ));
    };
    let toolkit = TOOLKIT_CONFIGS.into_iter().find_map(|path| read_on_node(host, path)).unwrap_or_default();
    Ok(judge(&name, &runtime, settings.node_cdi_dir.as_ref().unwrap_or(&settings.cdi_dir), &toolkit))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tessera_api::gpunode::Level;

    use super::*;

    fn levels(runtime: &Runtime, toolkit: &str) -> Vec<Level> {
        judge("it", runtime, "/var/run/cdi".as_ref(), toolkit).iter().map(|check| check.level).collect()
    }

    #[test]
    fn containerds_settings_are_judged() {
        let nvidia = json!({"defaultRuntimeName": "nvidia", "runtimes": {"nvidia": {"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}}}});
        let leaky =
            of_containerd(&json!({"containerd": nvidia, "enableCDI": true, "cdiSpecDirs": ["/etc/cdi", "/run/cdi/"]}));
        assert_eq!(levels(&leaky, &format!("#{OBEYS_VARIABLE} = false")), [Level::Ok, Level::Warning]);
        assert_eq!(levels(&leaky, &format!("{OBEYS_VARIABLE} = false\r\n")), [Level::Ok, Level::Ok]);
        assert_eq!(levels(&of_containerd(&json!({"enableCDI": false})), ""), [Level::Error, Level::Ok]);
        assert_eq!(levels(&of_containerd(&json!({"cdiSpecDirs": ["/etc/cdi"]})), ""), [Level::Error, Level::Ok]);
    }

    #[test]
    fn crios_later_files_win() {
        let text = "default_runtime = \"crun\"\ncdi_spec_dirs = [\n \"/a\", # \"/b\"\n \"/c\"]\ndefault_runtime = \"nvidia\"\n";
        assert_eq!(
            of_crio(text),
            Runtime {
                cdi_off: false,
                spec_dirs: vec!["/a".into(), "/c".into()],
                nvidia: Some(NvidiaHandler { name: "nvidia".into(), is_default: true })
            }
        );
    }
}
