//! Whether a job's programs can run on a card, and on a host.

use crate::{Arch, Criteria, Gpu, HostShortfall, Needs, Obstacle, Vendor, Version, Wanted};

impl Needs {
    /// For a question about the cards themselves, and not about one job.
    pub fn on_any_hardware() -> Needs {
        Needs { vendor: Some(Wanted::Any), arch: Some(Wanted::Any), ..Needs::default() }
    }

    /// Whether it asks for more than a release that knows only NVIDIA's cards and x86-64 would give it.
    pub fn names_hardware(&self) -> bool {
        self.vendor.is_some_and(|vendor| vendor != Wanted::Only(Vendor::Nvidia))
            || self.min_compute.or(self.min_cuda).is_some()
            || self.arch.is_some_and(|arch| arch != Wanted::Only(Arch::X86_64))
    }
}

impl Criteria<'_> {
    /// Why the job cannot run on a host of that type. A host of an unknown type passes.
    pub fn lack_of_arch(&self, has: Option<Arch>) -> Option<HostShortfall> {
        let Wanted::Only(needed) = self.arch() else { return None };
        has.filter(|&has| has != needed).map(|has| HostShortfall::OtherArch { has, needed })
    }

    /// Why the job's programs cannot use the card. A version that is not known is taken to be too old.
    pub(crate) fn other_hardware(&self, gpu: &Gpu) -> Option<Obstacle> {
        if ![Wanted::Any, Wanted::Only(gpu.vendor)].contains(&self.vendor()) {
            return Some(Obstacle::OtherVendor(gpu.vendor));
        }
        let needed = |least: Option<Version>, has| {
            least.filter(|&least| gpu.vendor == Vendor::Nvidia && has < Some(least))
        };
        if let Some(needed) = needed(self.needs.min_compute, gpu.compute_capability) {
            return Some(Obstacle::OldCard { has: gpu.compute_capability, needed });
        }
        needed(self.needs.min_cuda, gpu.cuda_version)
            .map(|needed| Obstacle::OldDriver { has: gpu.cuda_version, needed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples::host;
    use crate::{HostView, Rules, best_offer, fits_in};

    fn mixed(vendors: &[Vendor]) -> HostView {
        let mut view = host(&vec![24_000; vendors.len()]);
        view.cards.iter_mut().zip(vendors).for_each(|(card, vendor)| card.gpu.vendor = *vendor);
        view
    }

    fn chosen(view: &HostView, needs: &Needs) -> Option<Vec<u32>> {
        let offer = best_offer(view, Criteria::new(needs, &Rules::default()))?;
        Some(offer.gpus.iter().map(|gpu| gpu.index).collect())
    }

    #[test]
    fn a_jobs_cards_are_of_one_vendor() {
        let (view, rules) = (mixed(&[Vendor::Amd, Vendor::Nvidia, Vendor::Amd]), Rules::default());
        let any = |gpus| Needs { gpus, ..Needs::on_any_hardware() };
        assert_eq!(chosen(&view, &Needs::default()), Some(vec![1]));
        assert_eq!((chosen(&view, &any(2)), chosen(&view, &any(3))), (Some(vec![0, 2]), None));
        assert!(!view.could_ever_fit(Criteria::new(&any(3), &rules)));
        assert_eq!(fits_in(&view, Criteria::new(&any(3), &rules), 0), None);
    }

    #[test]
    fn a_host_of_another_type_gets_no_job_even_without_a_gpu() {
        let view = HostView { arch: Some(Arch::Aarch64), ..host(&[24_000]) };
        for gpus in [0, 1] {
            let fits = |arch: &str| {
                chosen(&view, &Needs { gpus, arch: arch.parse().ok(), ..Needs::default() }).is_some()
            };
            assert_eq!(["x86-64", "ARM64", "any"].map(fits), [false, true, true]);
        }
    }

    #[test]
    fn a_card_that_is_too_old_or_of_unknown_age_is_passed_over() {
        let mut view = host(&[24_000; 3]);
        view.cards[1].gpu.compute_capability = "8.9".parse().ok();
        view.cards[2].gpu.compute_capability = "10.0".parse().ok();
        let least = |text: &str| chosen(&view, &Needs { min_compute: text.parse().ok(), ..Needs::default() });
        assert_eq!(["8", "9.0", "12.0"].map(least), [Some(vec![1]), Some(vec![2]), None]);
        assert!(["86", "sm_80", "8,0", ""].iter().all(|text| text.parse::<Version>().is_err()));
    }

    #[test]
    fn records_have_the_words_of_the_command_line() {
        let all = [Wanted::Any, Wanted::Only(Arch::X86_64), Wanted::Only(Arch::Aarch64)];
        let text = serde_json::to_string(&all).unwrap();
        assert_eq!(text, r#"["any","x86_64","aarch64"]"#);
        assert_eq!(serde_json::from_str::<Vec<Wanted<Arch>>>(&text).unwrap(), all);
    }
}
