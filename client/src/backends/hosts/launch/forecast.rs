//! Where a list of jobs would start, if nothing changed meanwhile.

use gpudibs_jobs::rests::CardRecords;
use gpudibs_jobs::{Holdings, Spec};
use gpudibs_policy::{
    Criteria, HostOption, HostView, Offer, Preemption, Room, Rules, best_host, best_hosts, best_preemption,
};
use gpudibs_pool::{Host, Timestamp};

use crate::backend::Place;
use crate::backends::hosts::survey::survey_hosts;
use crate::context::Context;
use crate::failure::Result;

pub struct Forecast {
    hosts: Vec<(Host, HostView)>,
    rules: Rules,
    /// How many more GPUs the user may have.
    gpus_left: u32,
}

impl Forecast {
    pub fn new(context: &Context) -> Result<Forecast> {
        let hosts = context.hosts()?;
        let (mut views, hints) =
            survey_hosts(context, hosts.iter().filter(|host| host.enabled).cloned().collect())?;
        let records = CardRecords::all(&context.pool);
        views.iter_mut().flat_map(|(_, view)| view).for_each(|view| records.mark(view));
        let holds = Holdings::look(&context.pool)?.of(&gpudibs_pool::account::my_name());
        Ok(Forecast {
            hosts: views.into_iter().filter_map(|(host, view)| Some((host, view.ok()?))).collect(),
            rules: hints.rules(&context.pool.settings),

            gpus_left: context.pool.settings.limits.gpus_per_user.unwrap_or(u32::MAX).saturating_sub(holds),
        })
    }

    /// Where the job would start, or `None` if it would queue. Its cards count as taken in later calls.
    pub fn place(&mut self, spec: &Spec) -> Option<Place> {
        let needs = &spec.needs;
        let criteria =
            Criteria::new(needs, &self.rules).by(gpudibs_pool::asker(&spec.user, spec.time_limit()));
        let able = || {
            self.hosts
                .iter()
                .enumerate()
                .filter(|(_, (host, _))| host.takes(needs) && needs.counted_gpus() <= self.gpus_left)
        };
        if needs.spans_hosts() {
            let options = Vec::from_iter(able().map(|(host, (_, view))| HostOption {
                host,
                view,
                soonest: Room::Free,
            }));
            let chosen =
                best_hosts(&options, criteria)?.hosts.into_iter().map(|(at, offer)| Some((at, offer?.gpus)));
            let chosen: Vec<_> = chosen.collect::<Option<_>>()?;
            chosen.iter().for_each(|(at, gpus)| self.hosts[*at].1.give_to("", gpus, criteria));
            self.gpus_left -= needs.counted_gpus();
            let (first, gpus) = chosen.iter().min_by_key(|(at, _)| &self.hosts[*at].0.name)?;
            return Some((self.hosts[*first].0.name.clone(), gpus.iter().map(|gpu| gpu.index).collect()));
        }
        let now = Timestamp::now().micros();
        let free = best_host(able().map(|(at, (_, view))| (at, view)), criteria);
        let (at, taken) = free
            .map(|(at, Offer { gpus, .. })| (at, Preemption { gpus, victims: Vec::new() }))
            .or_else(|| {
                let each =
                    able().filter_map(|(at, (_, view))| Some((at, best_preemption(view, criteria, now)?)));
                each.min_by_key(|(_, preemption)| preemption.cost(now))
            })?;
        let (host, view) = &mut self.hosts[at];
        self.gpus_left -= needs.counted_gpus();
        view.place(&taken, criteria);
        Some((host.name.clone(), taken.gpus.iter().map(|gpu| gpu.index).collect()))
    }
}
