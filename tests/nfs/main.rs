//! The promises on real NFS: a Linux server and three clients, each a virtual machine with its own kernel.
//! Only the GPUs are simulated. `scripts/test-nfs --help` lists the arguments.
#![allow(clippy::unwrap_used)]

mod across_hosts;
mod calls;
mod cluster;
mod crowd;
#[allow(dead_code, unused_imports)]
#[path = "../harness/mod.rs"]
mod harness;
mod logout;
mod long_jobs;
mod mounts;
mod news;
mod outages;
mod races;

use std::time::{Duration, Instant};

use clap::Parser;
use cluster::Cluster;

const MOUNTS: [(&str, &str); 3] =
    [("4.2", "--vers 4.2"), ("3", "--vers 3"), ("3-nolock", "--vers 3 --options nolock")];

#[derive(PartialEq)]
enum Pass {
    /// The short pass, and the whole one.
    Short,
    Whole,
    /// The whole pass, on the first kind of mount that it tries.
    Once,
}

/// Each returns what it measured.
type Scenario = (&'static str, fn(&Cluster) -> String, Pass);

macro_rules! scenarios {
    ($($scenario:path: $pass:ident,)*) => { [$((stringify!($scenario), $scenario, Pass::$pass)),*] };
}

const SCENARIOS: &[Scenario] = &scenarios![
    races::submits_from_three_machines_and_two_users_never_collide: Short,
    races::bookings_never_overlap_and_sharers_never_get_more_than_fits: Whole,
    races::one_user_clears_anothers_dead_lock_and_never_a_live_one: Whole,
    news::starts_output_and_ends_show_on_other_machines_at_once: Short,
    long_jobs::jobs_are_warned_preempted_updated_and_promised_memory: Short,
    calls::each_thing_takes_few_calls: Short,
    calls::running_and_waiting_take_few_calls_a_second: Whole,
    crowd::many_hosts_and_users_keep_to_the_model: Once,
    outages::the_queue_drains_after_the_login_node_loses_power: Short,
    outages::a_host_loses_power_and_comes_back: Whole,
    outages::a_host_that_is_cut_off_keeps_its_jobs_and_obeys_limits_and_cancels: Short,
    outages::the_server_restarts: Whole,
    across_hosts::a_job_is_retried_only_once_its_node_without_power_or_disk_is_back: Whole,
    mounts::a_pool_that_one_host_mounts_otherwise_works_or_is_explained: Whole,
    logout::jobs_and_runners_outlive_a_logout_or_are_refused: Whole,
];

/// Runs scenarios on virtual machines that share a real NFS export. Needs root, on Debian 12.
#[derive(Parser)]
#[command(name = "scripts/test-nfs", bin_name = "scripts/test-nfs")]
struct Args {
    /// Only scenarios whose names contain one of these
    names: Vec<String>,
    /// Only this kind of mount
    #[arg(long, value_parser = MOUNTS.map(|(name, _)| name))]
    mount: Option<String>,
    /// Only the scenarios of the short pass
    #[arg(long)]
    short: bool,
    /// The server's lease and grace period in seconds. Linux's own is 90
    #[arg(long, default_value_t = 20)]
    lease: u64,
}

fn main() {
    let args = Args::parse();
    let is_wanted = |(name, _, pass): &&Scenario| {
        (*pass == Pass::Short || !args.short)
            && (args.names.is_empty() || args.names.iter().any(|part| name.contains(part)))
    };
    let mut scenarios = Vec::from_iter(SCENARIOS.iter().filter(is_wanted));
    assert!(!scenarios.is_empty(), "no scenario has such a name");
    for (mount, options) in
        MOUNTS.iter().filter(|(name, _)| args.mount.as_ref().is_none_or(|only| only == name))
    {
        let cluster = Cluster::boot(options, Duration::from_secs(args.lease), args.short);
        for (name, scenario, _) in &scenarios {
            println!("NFS {mount}: {name}");
            let began = Instant::now();
            let figures = scenario(&cluster);
            println!("    ok, in {} s. {figures}", began.elapsed().as_secs());
        }
        scenarios.retain(|(_, _, pass)| *pass != Pass::Once);
        if scenarios.is_empty() {
            break;
        }
    }
}
