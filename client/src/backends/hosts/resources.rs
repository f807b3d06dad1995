//! What a job's options for nodes, processors and memory mean on a lab's own hosts.

use gpudibs_policy::{Criteria, Needs, Wanted, count};
use gpudibs_pool::{Hints, Host};

use super::survey::survey_hosts;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::request::{ResourceOptions, shape};

/// `has_gpu_count` says whether `--gpus` was given.
pub fn resolve(
    context: &Context,
    options: &ResourceOptions,
    needs: &mut Needs,
    has_gpu_count: bool,
) -> Result<()> {
    options.apply_to_each_host(needs)?;
    let (nodes, total) = options.nodes_and_total_gpus()?;
    needs.nodes = nodes.or(needs.nodes);
    if let Some(total) = total {
        let gpus = (has_gpu_count || !needs.gpu_ids.is_empty()).then_some(needs.gpus);
        let (nodes, gpus) = shape(total, nodes, gpus, || most_gpus_on_a_host(context, needs))?;
        (needs.nodes, needs.gpus) = (Some(nodes), gpus);
    }
    check(context, needs)
}

/// At least 1, so that a pool without any suitable card is refused like any other request for too much.
fn most_gpus_on_a_host(context: &Context, needs: &Needs) -> Result<u32> {
    let hosts = Vec::from_iter(context.hosts()?.iter().filter(|host| host.enabled && host.takes(needs)));
    let known = Hints::load(&context.pool);
    let unknown = hosts.iter().filter(|host| known.view(host).is_none()).map(|&host| host.clone()).collect();
    let hints = survey_hosts(context, unknown)?.1;
    let rules = hints.rules(&context.pool.settings);
    let suitable = |host: &&Host| Some(hints.view(host)?.suitable_cards(Criteria::new(needs, &rules)));
    Ok(hosts.iter().filter_map(suitable).fold(1, usize::max) as u32)
}

fn check(context: &Context, needs: &Needs) -> Result<()> {
    let settings = &context.pool.settings;
    if !needs.spans_hosts() {
        return Ok(());
    }
    let unshared = needs.hosts.iter().find(|name| !settings.host(name).shared);
    let able = settings.hosts.iter().filter(|host| host.enabled && host.takes(needs)).count();
    let refusal = match unshared {
        _ if needs.share_mb.is_some() => {
            Failure::usage("a job on several hosts cannot --share its cards").hint("leave out --share")
        }
        _ if needs.vendor == Some(Wanted::Any) && needs.gpus > 0 => Failure::usage(
            "a job's cards are all of one vendor, so a job on several hosts cannot have --vendor any",
        )
        .hint("name the vendor"),
        Some(host) => {
            Failure::usage(format!("{host} has no shared disk, through which the hosts of a job agree"))
                .hint("name other hosts, or run it on one")
        }
        None if needs.sync => {
            Failure::usage("a job on several hosts needs the shared disk, and cannot use --sync")
                .hint("run it on one host")
        }
        None if able < needs.host_count() => Failure::usage(format!(
            "the job needs {} hosts, and may use only {}",
            needs.host_count(),
            count(able, "host")
        ))
        .hint("`gpudibs gpus` lists the hosts; only those with the shared disk count"),
        None => return Ok(()),
    };
    Err(refusal)
}
