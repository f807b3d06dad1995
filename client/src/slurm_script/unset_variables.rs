//! Finding the variables of Slurm's that a script reads, and that it will not have on a lab's own hosts.

use std::collections::BTreeSet;

/// What a job or its steps are given there, after `SLURM_`. Those of an array come on top.
const GIVEN: &str = "CPUS_ON_NODE CPUS_PER_TASK GPUS_ON_NODE GPUS_PER_NODE GPUS_PER_TASK JOBID JOB_GPUS JOB_ID JOB_NAME \
    JOB_NODELIST JOB_NUM_NODES JOB_USER LOCALID MEM_PER_NODE NNODES NODEID NODELIST NPROCS NTASKS NTASKS_PER_NODE PROCID \
    RESTART_COUNT STEP_NUM_NODES STEP_NUM_TASKS SUBMIT_DIR SUBMIT_HOST";

/// Their names. One that the script sets, or gives a fallback, is left out.
pub fn unset_variables(script: &str, is_array: bool) -> BTreeSet<String> {
    let code = Vec::from_iter(script.lines().filter(|line| !line.trim_start().starts_with('#'))).join("\n");
    let is_given = |name: &str| {
        GIVEN.split_whitespace().any(|given| given == name) || (is_array && name.starts_with("ARRAY_"))
    };
    let is_handled =
        |name: &str| ["=", ":-", ":=", ":+"].iter().any(|sign| code.contains(&format!("SLURM_{name}{sign}")));
    let read = code.split('$').skip(1).filter_map(|rest| rest.trim_start_matches('{').strip_prefix("SLURM_"));
    let names = read.filter_map(|rest| rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next());
    names.filter(|name| !is_given(name) && !is_handled(name)).map(|name| format!("SLURM_{name}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_variable_that_nothing_sets_is_found() {
        let script = "# $SLURM_OLD\ncp x ${SLURM_TMPDIR}/$SLURM_JOB_ID-$SLURM_ARRAY_TASK_ID ${SLURM_A:-1}\nSLURM_B=2; echo $SLURM_B";
        assert_eq!(Vec::from_iter(unset_variables(script, true)), ["SLURM_TMPDIR"]);
        assert_eq!(Vec::from_iter(unset_variables(script, false)), ["SLURM_ARRAY_TASK_ID", "SLURM_TMPDIR"]);
    }
}
