//! The kinds of hardware that a job's programs are built for: a GPU's vendor and age, and a host's processor type.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Criteria, Gpu, InvalidValue, Lack, Needs, Obstacle};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
}

/// A processor type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Arch {
    X86_64,
    Aarch64,
    #[serde(other)]
    Other,
}

impl Arch {
    /// The one that this program is built for.
    pub fn own() -> Arch {
        std::env::consts::ARCH.parse().unwrap_or(Arch::Other)
    }
}

/// What `--vendor` or `--arch` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted<T> {
    Any,
    #[serde(untagged)]
    Only(T),
}

/// A compute capability or a CUDA release, such as 8.6 or 12.4.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl Needs {
    /// For a question about the cards themselves, and not about one job.
    pub fn on_any_hardware() -> Needs {
        Needs { vendor: Some(Wanted::Any), arch: Some(Wanted::Any), ..Needs::default() }
    }

    /// Whether it asks for more than a release that knows only NVIDIA's cards and x86-64 would give it.
    pub fn names_hardware(&self) -> bool {
        self.vendor.is_some()
            || self.min_compute.or(self.min_cuda).is_some()
            || self.arch.is_some_and(|arch| arch != Wanted::Only(Arch::X86_64))
    }
}

impl Criteria<'_> {
    pub fn vendor(&self) -> Wanted<Vendor> {
        self.needs.vendor.unwrap_or(Wanted::Only(self.rules.vendor.unwrap_or_default()))
    }

    pub fn arch(&self) -> Wanted<Arch> {
        self.needs.arch.unwrap_or(self.rules.arch)
    }

    /// Why the job cannot run on a host of that type. A host of an unknown type passes.
    pub fn lack_of_arch(&self, has: Option<Arch>) -> Option<Lack> {
        let Wanted::Only(needed) = self.arch() else { return None };
        has.filter(|&has| has != needed).map(|has| Lack::OtherArch { has, needed })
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

impl FromStr for Vendor {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Vendor, InvalidValue> {
        match text.trim().to_lowercase().as_str() {
            "nvidia" => Ok(Vendor::Nvidia),
            "amd" => Ok(Vendor::Amd),
            _ => Err("give nvidia, amd or any".into()),
        }
    }
}

impl FromStr for Arch {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Arch, InvalidValue> {
        match text.trim().to_lowercase().as_str() {
            "x86_64" | "x86-64" | "x86" | "amd64" => Ok(Arch::X86_64),
            "aarch64" | "arm64" | "arm" => Ok(Arch::Aarch64),
            _ => Err("give x86_64, aarch64 or any".into()),
        }
    }
}

impl<T: FromStr> FromStr for Wanted<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Wanted<T>, T::Err> {
        if text.trim().eq_ignore_ascii_case("any") { Ok(Wanted::Any) } else { text.parse().map(Wanted::Only) }
    }
}

impl FromStr for Version {
    type Err = InvalidValue;

    /// A third number, as in CUDA 12.4.1, is passed over. `86` for 8.6 is refused, since no card would ever be that new.
    fn from_str(text: &str) -> Result<Version, InvalidValue> {
        let numbers: Result<Vec<u32>, _> = text.trim().split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[major @ ..30]) => Ok(Version { major, minor: 0 }),
            Ok(&[major, minor] | &[major, minor, _]) => Ok(Version { major, minor }),
            _ => Err("give a version with its dot, such as 8.0 or 12.4".into()),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Version, InvalidValue> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> String {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Vendor::Nvidia => "nvidia",
            Vendor::Amd => "amd",
        })
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Arch::X86_64 => "x86_64",
            Arch::Aarch64 => "aarch64",
            Arch::Other => "other",
        })
    }
}

impl<T: fmt::Display> fmt::Display for Wanted<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Wanted::Any => f.write_str("any"),
            Wanted::Only(one) => one.fmt(f),
        }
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
