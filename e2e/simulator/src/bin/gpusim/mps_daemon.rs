//! The MPS control daemon.
//!
//! It runs at most one server, started for the first client or on request. A server keeps the default limits that
//! were set when it started. Unless it is multi-user it serves one user, and others wait until it has no clients. After
//! a client's fault it takes no new ones until all that it had have ended.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tessera_simulator::Machine;
use tessera_simulator::mps::{self, ATTACH, Attachment, Grant};
use tessera_simulator::processes::{self, Process, Role};

use crate::mps_server::ServerProcess;

/// How often an idle daemon looks for an injected fault.
const POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
struct Limits {
    threads: f64,
    /// Bytes for each client, by device UUID.
    memory: BTreeMap<String, u64>,
}

struct Server {
    process: ServerProcess,
    uid: u32,
    limits: Limits,
}

struct Daemon {
    machine: Machine,
    devices: Vec<String>,
    multiuser: bool,
    defaults: Limits,
    server: Option<Server>,
}

pub fn run(multiuser: bool) -> anyhow::Result<()> {
    let machine = Machine::from_env();
    let defaults = Limits { threads: 100.0, memory: BTreeMap::new() };
    let mut daemon = Daemon { devices: mps::devices(&machine)?, machine, multiuser, defaults, server: None };
    daemon.check_fault()?;
    let requests = listen()?;
    let outcome = daemon.serve(&requests);
    let _ = fs::remove_file(mps::socket_path());
    outcome
}

/// Binds the socket, and yields each command with the connection to answer on.
fn listen() -> anyhow::Result<mpsc::Receiver<(String, UnixStream)>> {
    let path = mps::socket_path();
    ensure!(UnixStream::connect(&path).is_err(), "An instance of this daemon is already running");
    path.parent().map_or(Ok(()), fs::create_dir_all).context("create the pipe directory")?;
    let _ = fs::remove_file(&path);
    let listener = UnixListener::bind(&path).with_context(|| format!("listen on {}", path.display()))?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;

    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            // Each connection has a thread, so that a silent one holds up no other.
            let sender = sender.clone();
            std::thread::spawn(move || {
                let mut line = String::new();
                if BufReader::new(&stream).read_line(&mut line).is_ok() {
                    let _ = sender.send((line, stream));
                }
            });
        }
    });
    Ok(requests)
}

impl Daemon {
    fn serve(&mut self, requests: &mpsc::Receiver<(String, UnixStream)>) -> anyhow::Result<()> {
        loop {
            let request = requests.recv_timeout(POLL);
            self.check_fault()?;
            if let Some(server) = &self.server
                && processes::find(self.machine.kernel(), &server.process.name).is_none()
            {
                self.server = None;
            }
            let Ok((line, mut stream)) = request else { continue };
            let words: Vec<&str> = line.split_whitespace().collect();
            if words.first() == Some(&"quit") {
                // The caller gets its reply only once the devices are free.
                self.server = None;
                return Ok(());
            }
            for line in self.execute(&words).unwrap_or_else(|error| vec![format!("{error:#}")]) {
                let _ = writeln!(stream, "{line}");
            }
        }
    }

    fn check_fault(&self) -> anyhow::Result<()> {
        ensure!(!self.machine.snapshot()?.mps_fails, "MPS control daemon failed: cannot initialize the CUDA driver");
        Ok(())
    }

    /// Carries out one command and returns the lines of its reply.
    fn execute(&mut self, words: &[&str]) -> anyhow::Result<Vec<String>> {
        Ok(match *words {
            [] => vec![],
            [ATTACH, device, uid] => {
                let attachment = self.attach(device, uid.parse()?);
                let attachment = attachment.unwrap_or_else(|error| Attachment::Refused(format!("{error:#}")));
                vec![serde_json::to_string(&attachment)?]
            }
            ["get_server_list"] => self.server.iter().map(|server| server.process.pid().to_string()).collect(),
            ["get_server_status", pid] if self.machine.snapshot()?.driver_release() >= vec![550] => {
                let has_fault = mps::has_fault(&self.machine, &self.find_server(pid)?.process.name)?;
                vec![if has_fault { "FAULT" } else { "ACTIVE" }.to_owned()]
            }
            ["start_server", "-uid", uid] => {
                self.server_for(uid.parse()?)?;
                vec![]
            }
            ["get_client_list", pid] => {
                let clients = self.clients(self.find_server(pid)?)?;
                clients.iter().filter_map(|client| client.pid).map(|pid| pid.to_string()).collect()
            }
            ["terminate_client", server, client] => {
                let server = self.find_server(server)?;
                ensure!(!mps::has_fault(&self.machine, &server.process.name)?, "807");
                let clients = self.clients(server)?;
                let pid = client.parse()?;
                let client = clients.iter().find(|client| client.pid == Some(pid));
                client.with_context(|| format!("Client {pid} not found"))?.revoke(self.machine.kernel())?;
                vec!["0".to_owned()]
            }
            ["get_default_active_thread_percentage"] => vec![format!("{:.1}", self.defaults.threads)],
            ["set_default_active_thread_percentage", percentage] => {
                self.defaults.threads = mps::parse_percentage(percentage)?;
                vec![format!("{:.1}", self.defaults.threads)]
            }
            ["set_default_device_pinned_mem_limit", device, size] => {
                let uuid =
                    mps::find_device(&self.devices, device).with_context(|| format!("Invalid device {device}"))?;
                self.defaults.memory.insert(uuid.clone(), tessera_simulator::parse_size(size)?);
                vec![]
            }
            [command, ..] => vec![format!("Unknown command \"{command}\"")],
        })
    }

    fn attach(&mut self, device: &str, uid: u32) -> anyhow::Result<Attachment> {
        ensure!(self.devices.iter().any(|served| served == device), "it does not serve {device}");
        if let Some(server) = &self.server
            && mps::has_fault(&self.machine, &server.process.name)?
        {
            return Ok(Attachment::NotReady);
        }
        let Some(Server { process, limits, .. }) = self.server_for(uid)? else { return Ok(Attachment::Wait) };
        let memory = limits.memory.get(device).copied();
        Ok(Attachment::Granted(Grant::new(process.name.clone(), limits.threads, memory)))
    }

    /// A running server for this user, or none while another user's has clients.
    fn server_for(&mut self, uid: u32) -> anyhow::Result<Option<&Server>> {
        if !self.multiuser
            && let Some(other) = &self.server
            && other.uid != uid
        {
            if !self.clients(other)?.is_empty() {
                return Ok(None);
            }
            self.server = None;
        }
        if self.server.is_none() {
            let process = ServerProcess::start(&self.devices)?;
            self.server = Some(Server { process, uid, limits: self.defaults.clone() });
        }
        Ok(self.server.as_ref())
    }

    fn find_server(&self, pid: &str) -> anyhow::Result<&Server> {
        self.server.as_ref().filter(|server| pid.parse() == Ok(server.process.pid())).context("Server not found")
    }

    fn clients(&self, server: &Server) -> anyhow::Result<Vec<Process>> {
        let role = Role::MpsClient(server.process.name.clone());
        Ok(processes::list(self.machine.kernel())?.into_iter().filter(|process| process.context.role == role).collect())
    }
}
