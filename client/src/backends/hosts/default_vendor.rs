//! The vendor for a job that names none: the pool's setting, else AMD in a pool without any NVIDIA card, else NVIDIA.
//!
//! It is fixed at the submit, so that no waiting job moves to other hardware when a host comes or goes.

use std::sync::{Mutex, PoisonError};

use gpudibs_policy::Vendor;
use gpudibs_pool::{Hints, Host};
use gpudibs_protocol::HostFault;

use super::ssh::HostError;
use super::survey::survey_hosts;
use crate::context::Context;

#[derive(Default)]
pub struct DefaultVendor(Mutex<Option<Vendor>>);

impl DefaultVendor {
    pub fn get(&self, context: &Context) -> Vendor {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *known.get_or_insert_with(|| {
            context.pool.settings.select.vendor.unwrap_or_else(|| of_the_cards(context))
        })
    }

    /// Works it out anew, since hosts have been probed. Returns whether it has changed.
    pub fn reconsider(&self, context: &Context) -> bool {
        let before = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        before.is_some_and(|before| before != self.get(context))
    }
}

/// A host is asked only if all the cards that are known are AMD's.
fn of_the_cards(context: &Context) -> Vendor {
    let (settings, hints) = (&context.pool.settings, Hints::load(&context.pool));
    if hints.has_vendor(settings, Vendor::Nvidia) || !hints.has_vendor(settings, Vendor::Amd) {
        context.keep_hints(hints);
        return Vendor::Nvidia;
    }
    let is_unknown = |host: &&Host| host.enabled && !hints.knows(&host.name);
    let Ok((answers, hints)) =
        survey_hosts(context, settings.hosts.iter().filter(is_unknown).cloned().collect())
    else {
        return Vendor::Nvidia;
    };
    let have_all_told =
        answers.iter().all(|(_, view)| matches!(view, Ok(_) | Err(HostError::Helper(HostFault::NoDriver))));
    if have_all_told && !hints.has_vendor(settings, Vendor::Nvidia) { Vendor::Amd } else { Vendor::Nvidia }
}
