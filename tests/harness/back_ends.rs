//! One scenario as three tests: on hosts with the shared disk, on hosts without, and on a real Slurm.

#[allow(unused_macros, reason = "the benchmark shares this harness")]
macro_rules! on_all {
    ($(fn $name:ident($lab:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn scenario($lab: Lab) $body

            #[test]
            fn over_ssh() {
                scenario(Lab::with_two_nodes().over_ssh(""));
            }

            #[test]
            fn without_the_disk() {
                let mut lab = Lab::with_two_nodes().over_ssh("").with_unshared(&["n1", "n2"], "");
                // That is how long a cancel waits, here for the logs too.
                lab.set("jobs.kill_grace = '60s'");
                scenario(lab);
            }

            #[test]
            fn on_slurm() {
                scenario(Lab::on_slurm(""));
            }
        }
    )*};
}

pub(crate) use on_all;
