//! What jobs leave on hosts without the shared disk: results to fetch, and versions of the code to prune.

use std::collections::BTreeMap;

use gpudibs_jobs::AttemptId;
use gpudibs_pool::{Host, Timestamp};
use gpudibs_protocol::Request;
use gpudibs_protocol::synced::{PruneCode, PrunedCode, ReadClock};

use super::drivers::{Drivers, ask_all};
use super::synced;
use crate::context::Context;
use crate::failure::Result;
use crate::job::Job;

/// Fetches the results that these jobs still have on their hosts. Returns whether there was no error.
pub fn fetch_results(context: &Context, jobs: &mut [Job]) -> Result<bool> {
    let mut by_host: BTreeMap<String, Vec<AttemptId>> = BTreeMap::new();
    for job in jobs.iter() {
        let unharvested = job.unharvested()?;
        for attempt in unharvested.iter().chain((!job.is_finished()).then_some(&job.attempt)) {
            if let Some(run) = attempt.state()?.run().filter(|run| run.unshared.is_some()) {
                by_host.entry(run.host().into()).or_default().push(attempt.id.clone());
            }
        }
    }
    let hosts = by_host.keys().map(|host| context.pool.settings.host(host)).collect();
    let mut is_whole = true;
    for (host, answer) in
        ask_all(context, hosts, |drivers, host| drivers.of(host).fetch_results(by_host[&host.name].clone()))?
    {
        let errors = answer.map_or_else(|error| vec![error.to_string()], |settled| settled.errors);
        errors.iter().for_each(|error| context.warn(format!("{}: {error}", host.name)));
        is_whole &= errors.is_empty();
    }
    jobs.iter_mut().filter(|job| !job.is_finished()).try_for_each(Job::refresh)?;
    Ok(is_whole)
}

pub fn hosts_with_code(context: &Context) -> Result<Vec<(Host, Timestamp)>> {
    let used =
        context.pool.settings.unshared_hosts().filter(|host| synced::has_been_used(&context.pool, host));
    ask_about_code(context, used.map(|host| (host.clone(), ReadClock)).collect())
}

pub fn prune_code(context: &Context, requests: Vec<(Host, PruneCode)>) -> Result<Vec<(String, PrunedCode)>> {
    Ok(ask_about_code(context, requests)?.into_iter().map(|(host, pruned)| (host.name, pruned)).collect())
}

/// Sends each host its request. A host that fails gets a warning, and keeps its versions of the code for now.
fn ask_about_code<R: Request>(context: &Context, requests: Vec<(Host, R)>) -> Result<Vec<(Host, R::Reply)>> {
    let hosts = requests.iter().map(|(host, _)| host.clone()).collect();
    let requests = BTreeMap::from_iter(requests.into_iter().map(|(host, request)| (host.name, request)));
    let ask = |drivers: &mut Drivers, host: &Host| {
        let request = requests[&host.name].clone();
        drivers.worker(host).run(|synced| synced.ask(request))
    };
    let mut replies = Vec::new();
    for (host, answer) in ask_all(context, hosts, ask)? {
        match answer {
            Ok(reply) => replies.push((host, reply)),
            Err(error) => context.warn(format!("{}: {error}; its versions of the code stay", host.name)),
        }
    }
    Ok(replies)
}
