//! Where a list of jobs would start, if nothing changed meanwhile.

use gpudibs_jobs::{Holdings, Spec};
use gpudibs_policy::{Criteria, HostView, Rules, best_offer};
use gpudibs_pool::Host;

use crate::context::Context;
use crate::failure::Result;
use crate::overview;

pub struct Forecast {
    hosts: Vec<(Host, HostView)>,
    rules: Rules,
    /// How many more jobs may start, and how many more GPUs they may have.
    jobs_left: u32,
    gpus_left: u32,
}

/// A host, and the indices of cards on it.
type Place = (String, Vec<u32>);

impl Forecast {
    pub fn new(context: &Context, max_running: Option<u32>) -> Result<Forecast> {
        let hosts = if context.is_slurm() { &[] } else { context.hosts()? };
        let (views, hints) =
            overview::survey(context, hosts.iter().filter(|host| host.enabled).cloned().collect())?;
        let holds = Holdings::look(&context.pool)?.of(&gpudibs_pool::account::my_name());
        Ok(Forecast {
            hosts: views.into_iter().filter_map(|(host, view)| Some((host, view.ok()?))).collect(),
            rules: hints.rules(&context.pool.settings),
            jobs_left: max_running.unwrap_or(u32::MAX),
            gpus_left: context.pool.settings.limits.gpus_per_user.unwrap_or(u32::MAX).saturating_sub(holds),
        })
    }

    pub fn place(&self, spec: &Spec) -> Option<Place> {
        let (needs, asker) = (&spec.needs, gpudibs_pool::asker(&spec.user, spec.time_limit()));
        let criteria = Criteria::new(needs, &self.rules).by(asker);
        let hosts = self
            .hosts
            .iter()
            .filter(|(host, _)| host.takes(needs) && self.jobs_left > 0 && needs.gpus <= self.gpus_left);
        let (host, offer) = hosts
            .filter_map(|(host, view)| Some((host, best_offer(view, criteria)?)))
            .min_by_key(|(_, offer)| (offer.grade, offer.usage))?;
        Some((host.name.clone(), offer.gpus.iter().map(|gpu| gpu.index).collect()))
    }

    pub fn take(&mut self, (host, indices): &Place, spec: &Spec) {
        (self.jobs_left, self.gpus_left) = (self.jobs_left - 1, self.gpus_left - indices.len() as u32);
        for (_, view) in self.hosts.iter_mut().filter(|(it, _)| it.name == *host) {
            view.free_cores = view.free_cores.saturating_sub(indices.is_empty().into());
            // Slices share an index, so it is asked again which they are.
            let criteria = Criteria::new(&spec.needs, &self.rules)
                .by(gpudibs_pool::asker(&spec.user, spec.time_limit()));
            let gpus = best_offer(view, criteria).map(|offer| offer.gpus).unwrap_or_default();
            let taken = view.cards.iter_mut().filter(|card| gpus.contains(&card.gpu));
            taken.for_each(|card| card.give_to("", &spec.user, spec.needs.share_mb, None));
        }
    }
}
