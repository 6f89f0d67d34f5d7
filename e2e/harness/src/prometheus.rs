//! A real Prometheus with its default limits. It listens in the network namespace of the thread that starts it.

use std::fs;
use std::net::TcpListener;
use std::process::Child;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cluster::{Cluster, NAMESPACE, items, text};
use crate::machine::{Machine, Run, eventually};

#[derive(Clone, Copy, PartialEq)]
pub enum Scraping {
    Once,
    /// Also by a job for all annotated pods, which has no `honor_labels`.
    Twice,
}

pub struct Prometheus {
    pub port: u16,
    machine: Machine,
    process: Child,
    folder: tempfile::TempDir,
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        if let Err(error) = self.process.kill().and_then(|()| self.process.wait()) {
            eprintln!("stopping Prometheus: {error}");
        }
    }
}

impl Prometheus {
    /// `address` is an IP address to listen on.
    pub fn start(machine: &Machine, address: &str, config: &Value, flags: &[&str]) -> Result<Prometheus> {
        fs::create_dir_all(machine.repo.join(".dev"))?;
        let folder = tempfile::tempdir_in(machine.repo.join(".dev"))?;
        fs::write(folder.path().join("prometheus.yml"), config.to_string())?;
        let port = TcpListener::bind((address, 0))?.local_addr()?.port();
        let mut command = machine.command("prometheus");
        command.arg(format!("--web.listen-address={address}:{port}")).args(flags);
        command.env("NO_PROXY", "*").current_dir(&folder).stderr(fs::File::create(folder.path().join("log"))?);
        let prometheus = Prometheus { port, machine: machine.clone(), process: command.spawn()?, folder };
        prometheus.gives("vector(1)", Some(1.0))?;
        Ok(prometheus)
    }

    /// One that finds Tessera's pods as the chart's PodMonitor does, and applies these `metric_relabel_configs`.
    pub fn scraping(cluster: &Cluster, scraping: Scraping, relabelings: &[Value]) -> Result<Prometheus> {
        let machine = &cluster.machine;
        let pods = json!({"role": "pod", "kubeconfig_file": machine.state.join("kubeconfig"), "namespaces": {"names": [NAMESPACE]}});
        let keep = json!({"source_labels": ["__meta_kubernetes_pod_container_port_name"], "regex": "metrics", "action": "keep"});
        let name = json!({"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"});
        let job = json!({
            "job_name": "tessera",
            "honor_labels": true,
            "kubernetes_sd_configs": [pods],
            "relabel_configs": [keep, name],
            "metric_relabel_configs": relabelings,
        });
        let mut jobs = vec![job];
        if scraping == Scraping::Twice {
            let mut second = jobs[0].clone();
            second["job_name"] = "annotated-pods".into();
            second["honor_labels"] = false.into();
            let namespace = json!({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"});
            second["relabel_configs"] = json!([keep, namespace]);
            jobs.push(second);
        }
        let alerts = machine.repo.join("deploy/helm/tessera/files/alerts.yaml");
        let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs, "rule_files": [alerts]});
        // Every address of the cluster's own network namespace, so that a Service can lead to it.
        let prometheus = Prometheus::start(machine, "0.0.0.0", &config, &[])?;
        prometheus.gives("sum(up{job='tessera'})", Some(3.0))?;
        Ok(prometheus)
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// A file in its working folder.
    pub fn read(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder.path().join(name))?)
    }

    /// Waits until it has compacted nothing for longer than its pause between two compactions.
    pub fn wait_until_idle(&self) -> Result<()> {
        let mut log = String::new();
        loop {
            let latest = self.read("log")?;
            if latest == log {
                return Ok(());
            }
            log = latest;
            std::thread::sleep(std::time::Duration::from_secs(70));
        }
    }

    pub fn numbers(&self, query: &str) -> Result<Vec<f64>> {
        let arguments = ["query", "instant", "-o", "json", &self.url(), query];
        let answer: Value = self.machine.command("promtool").args(arguments).output_of()?.parse()?;
        items(&answer).iter().map(|series| Ok(text(&series["value"][1]).parse()?)).collect()
    }

    /// Waits until the query gives some number, and `expected` if that is stated.
    pub fn gives(&self, query: &str, expected: Option<f64>) -> Result<()> {
        let is_expected =
            |number: &f64| number.is_finite() && expected.is_none_or(|expected| (number - expected).abs() < 0.01);
        eventually(query, || {
            let numbers = self.numbers(query)?;
            holds!(numbers.iter().any(is_expected), "it gives {numbers:?}")
        })
    }
}
