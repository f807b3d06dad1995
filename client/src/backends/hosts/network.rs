//! `doctor`'s check that hosts reach each other where the nodes of a job would meet.

use std::net::SocketAddr;

use gpudibs_policy::{Network, count, interfaces_to_meet_on};
use gpudibs_pool::Host;
use gpudibs_protocol::{Listen, Reach};

use super::drivers::Drivers;
use crate::backend::{Findings, Level};
use crate::context::Context;
use crate::failure::Result;

/// Each host calls so many others: those that follow it in the list, which goes round.
const MOST_CALLED: usize = 8;
/// So many hosts listen at a time, each through a connection that stays open. Neighbouring groups have a host in common.
const GROUP: usize = 32;
const FIX: &str = "name an interface that they share, as `address` under [[hosts]] in pool.toml, and open their firewalls to each other";

/// A failure is only a warning, since jobs on one host need no such network.
pub fn diagnose(context: &Context, hosts: &[(Host, Network)], findings: &mut Findings) -> Result<()> {
    for first in (0..hosts.len().saturating_sub(1)).step_by(GROUP - 1) {
        diagnose_group(context, &hosts[first..hosts.len().min(first + GROUP)], findings)?;
    }
    Ok(())
}

fn diagnose_group(context: &Context, hosts: &[(Host, Network)], findings: &mut Findings) -> Result<()> {
    let mut warn = |host: &Host, what: String| {
        findings.host = Some(host.name.clone());
        findings.problem(Level::Warning, "network", format!("{what}, which a job with --nodes needs"), FIX);
    };
    let interfaces = match interfaces_to_meet_on(&Vec::from_iter(hosts.iter().map(|(_, network)| network))) {
        Ok(interfaces) => interfaces,
        Err(at) => {
            warn(&hosts[at].0, "it has no network address".into());
            return Ok(());
        }
    };
    let (mut drivers, mut listening) = (Drivers::new(context)?, Vec::new());
    let asked = Vec::from_iter(
        hosts
            .iter()
            .zip(&interfaces)
            .map(|((host, _), it)| (host, it.address, drivers.connections.ask(host, Listen(it.address)))),
    );
    for (host, address, pending) in asked {
        match drivers.wait_for(pending) {
            Ok(port) => listening.push((host, SocketAddr::new(address, port))),
            Err(error) => warn(host, format!("it cannot listen at {address} ({error})")),
        }
    }
    let called = listening.len().saturating_sub(1).min(MOST_CALLED);
    let ask = |(at, &(host, address)): (usize, &(_, SocketAddr))| {
        let others = listening
            .iter()
            .cycle()
            .skip(at + 1)
            .take(called)
            .map(|(other, address)| (other.name.clone(), *address));
        (host, address.ip(), drivers.connections.ask(host, Reach(others.collect())))
    };
    let mut reached = Vec::new();
    for (host, address, pending) in Vec::from_iter(listening.iter().enumerate().map(ask)) {
        match drivers.wait_for(pending) {
            Ok(unreached) if unreached.is_empty() => reached.push((host, address)),
            Ok(unreached) => {
                for (name, why) in unreached {
                    let address = listening
                        .iter()
                        .find(|(other, _)| other.name == name)
                        .map(|(_, it)| it.ip().to_string());
                    warn(
                        host,
                        format!("it does not reach {name} at {} ({why})", address.unwrap_or_default()),
                    );
                }
            }
            Err(error) => warn(host, format!("it could not be asked to reach the others ({error})")),
        }
    }
    for (host, address) in reached {
        findings.host = Some(host.name.clone());
        findings.ok("network", format!("at {address}, and reaches {}", count(called, "other host")));
    }
    Ok(())
}
