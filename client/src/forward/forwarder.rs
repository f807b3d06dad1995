//! Keeping a job's ports forwarded, through its wait and its retries.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use gpudibs_jobs::{Run, State};
use gpudibs_pool::Transport;
use schemars::JsonSchema;
use serde::Serialize;

use super::listener::{self, SharedTarget, Target};
use super::ports::{PortChoice, worth_forwarding};
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::job::Job;

/// How long a host gets to answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long the search goes on after it has found a port. TensorBoard listens later than the helper that it starts.
const SETTLING: Duration = Duration::from_secs(60);

/// One port that has been brought to this machine.
#[derive(Serialize, JsonSchema)]
pub struct Forwarded {
    pub url: String,
    pub local_port: u16,
    pub host: String,
    pub remote_port: u16,
}

pub struct Forwarder {
    client: Client,
    choice: PortChoice,
    rank: usize,
    /// For each port, by its place in the choice: its number here, and where it leads.
    listeners: BTreeMap<usize, (u16, SharedTarget)>,
    /// The number of the attempt that they lead to.
    attempt: Option<u32>,
    search: Option<Search>,
}

/// Asking the job's host again and again what the job listens on.
struct Search {
    /// When it began, or last found something new.
    changed_at: Instant,
    due: Instant,
    found: Vec<SocketAddr>,
}

impl Forwarder {
    /// Fails at once if a port that is given for this machine is taken.
    pub fn new(client: &Client, choice: PortChoice, rank: usize) -> Result<Forwarder> {
        if let PortChoice::Given(pairs) = &choice {
            let other_ports =
                pairs.iter().filter_map(|pair| pair.local.filter(|&local| local != pair.remote));
            other_ports.map(listener::bind).collect::<Result<Vec<_>>>()?;
        }
        Ok(Forwarder {
            client: client.clone(),
            choice,
            rank,
            listeners: BTreeMap::new(),
            attempt: None,
            search: None,
        })
    }

    /// Call it with each new look at the job. Returns the ports whenever they have come to lead to something new.
    pub fn follow(&mut self, job: &Job) -> Result<Vec<Forwarded>> {
        job.require_mine()?;
        if !matches!(job.state, State::Starting(_) | State::Running(_)) {
            // Another user's job may get the port on that host.
            self.listeners
                .values()
                .for_each(|(_, target)| *target.lock().unwrap_or_else(PoisonError::into_inner) = None);
            return Ok(Vec::new());
        } else if self.attempt == Some(job.attempt.id.number) && self.search.is_none() {
            return Ok(Vec::new());
        }
        self.search.take_if(|search| !search.found.is_empty() && self.attempt != Some(job.attempt.id.number));
        let run = job.running_node(self.rank)?;
        let wanted = self.wanted(job, run)?;
        if !wanted.is_empty() {
            self.attempt = Some(job.attempt.id.number);
        }
        wanted.into_iter().enumerate().map(|(at, port)| self.open(at, run, port)).collect()
    }

    fn wanted(&mut self, job: &Job, run: &Run) -> Result<Vec<Wanted>> {
        let on_loopback = |local, remote| Wanted { local, name: "localhost".into(), remote };
        match &self.choice {
            PortChoice::Given(pairs) => {
                Ok(pairs.iter().map(|pair| on_loopback(pair.local, pair.remote)).collect())
            }
            PortChoice::Own => Ok(Vec::from_iter(run.port().map(|port| on_loopback(None, port)))),
            PortChoice::Listening => Ok(self.search(job, run)?.into_iter().map(Wanted::at).collect()),
        }
    }

    /// What the job listens on, if that is news.
    fn search(&mut self, job: &Job, run: &Run) -> Result<Vec<SocketAddr>> {
        let (now, is_first) = (Instant::now(), self.search.is_none());
        let search = self.search.get_or_insert(Search { changed_at: now, due: now, found: Vec::new() });
        if now < search.due {
            return Ok(Vec::new());
        }
        let found = match self.client.processes(job, self.rank, PATIENCE) {
            Ok(processes) => worth_forwarding(&processes, run.port()),
            // What is forwarded already outlasts a dropped connection.
            Err(_) if !search.found.is_empty() => Vec::new(),
            Err(failure) => return Err(failure),
        };
        if found.is_empty() && is_first {
            self.client.note(format!("waiting for {} to listen on a port", job.label()));
        }
        let is_news = !found.is_empty() && found != search.found;
        if is_news {
            (search.changed_at, search.found) = (now, found.clone());
        }
        let quiet = search.changed_at.elapsed();
        search.due = Instant::now() + (quiet / 4).clamp(Duration::from_millis(500), Duration::from_secs(30));
        self.search.take_if(|search| !search.found.is_empty() && quiet > SETTLING);
        Ok(if is_news { found } else { Vec::new() })
    }

    fn open(&mut self, at: usize, run: &Run, Wanted { local, name, remote }: Wanted) -> Result<Forwarded> {
        let host = self.client.pool.settings.host(run.host());
        let forwarded = |name: &str, local_port| Forwarded {
            url: format!("http://{name}:{local_port}/"),
            local_port,
            host: run.host().into(),
            remote_port: remote,
        };
        // On the job's own machine, a listener on the job's port would take that from the job.
        let is_here = run.holder.machine.is_here();
        if !self.listeners.contains_key(&at) {
            if is_here && local.map_or(host.transport == Transport::Local, |local| local == remote) {
                return Ok(forwarded(&name, remote));
            }
            // With the same number, the addresses that the job prints work here too.
            let alike = || (!is_here).then(|| listener::bind(remote).ok()).flatten();
            let socket =
                local.map_or_else(|| alike().map_or_else(|| listener::bind(0), Ok), listener::bind)?;
            let port = socket.local_addr().map_err(|error| Failure::failed(error.to_string()))?.port();
            let target = SharedTarget::default();
            listener::serve(&self.client, socket, target.clone())?;
            self.listeners.insert(at, (port, target));
        }
        let (port, target) = &self.listeners[&at];
        *target.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Target { host, address: format!("{name}:{remote}") });
        Ok(forwarded("127.0.0.1", *port))
    }
}

struct Wanted {
    local: Option<u16>,
    /// What the job's host calls the address at which the job listens.
    name: String,
    remote: u16,
}

impl Wanted {
    fn at(address: SocketAddr) -> Wanted {
        let name = match address {
            SocketAddr::V4(address) if address.ip().is_unspecified() => "127.0.0.1".into(),
            SocketAddr::V4(address) => address.ip().to_string(),
            SocketAddr::V6(address) if address.ip().is_unspecified() => "[::1]".into(),
            SocketAddr::V6(address) => format!("[{}]", address.ip()),
        };
        Wanted { local: None, name, remote: address.port() }
    }
}
