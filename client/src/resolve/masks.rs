//! The variables and flags by which a program is told which cards to use, where they are not gpudibs's own.

use std::collections::BTreeSet;

use gpudibs_jobs::{Spec, import_paths, shell_text};
use gpudibs_policy::{Vendor, Wanted, count};
use gpudibs_pool::variables::{self, CUDA_MASK, HIP_MASK, ROCR_MASK};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::pool_path;

const MASKS: [&str; 3] = [CUDA_MASK, HIP_MASK, ROCR_MASK];
/// Words that may stand before an assignment.
const BEFORE_ASSIGNMENT: [&str; 12] =
    ["export", "declare", "typeset", "if", "then", "else", "do", "while", "{", "!", "time", "exec"];
/// Pairs of a program and a flag that makes it overwrite or ignore `CUDA_VISIBLE_DEVICES`.
const FLAGS: [(&str, &str); 10] = [
    ("deepspeed", "--hostfile"),
    ("deepspeed", "-H"),
    ("deepspeed", "--num_gpus"),
    ("deepspeed", "--include"),
    ("deepspeed", "--exclude"),
    ("accelerate", "--gpu_ids"),
    ("accelerate", "--gpu-ids"),
    ("docker", "--gpus"),
    ("podman", "--gpus"),
    ("nvidia-docker", "run"),
];

/// On a personal pool, the cards that the submitter's own mask allows, as inside a Slurm allocation.
pub fn inherited(context: &Context, gpus: u32) -> Result<Option<Vec<String>>> {
    let Some(mask) = own_mask(context, gpus, CUDA_MASK) else { return Ok(None) };
    // CUDA stops at the first entry that names no card.
    let names_card =
        |entry: &&str| entry.parse::<u32>().is_ok() || entry.starts_with("GPU-") || entry.starts_with("MIG-");
    let entries = Vec::from_iter(mask.split(',').map(str::trim).take_while(names_card).map(String::from));
    if entries.len() < gpus as usize {
        return Err(Failure::usage(format!(
            "your CUDA_VISIBLE_DEVICES={mask} allows {}, and the job needs {gpus}",
            count(entries.len(), "GPU")
        ))
        .hint("unset it, to choose among all cards of this machine"));
    }
    Ok(Some(entries))
}

/// The same for AMD's cards. HIP's mask, or else CUDA's, counts among those that ROCr's leaves.
pub fn inherited_by_rocm(context: &Context, gpus: u32) -> Option<Vec<u32>> {
    let numbers = |name| {
        let mask = own_mask(context, gpus, name)?;
        Some(Vec::from_iter(mask.split(',').map_while(|entry| entry.trim().parse::<u32>().ok())))
    };
    match (numbers(ROCR_MASK), numbers(HIP_MASK).or_else(|| numbers(CUDA_MASK))) {
        // Slurm gives all three the same numbers, which name the cards.
        (Some(left), Some(among)) if left != among => {
            Some(among.iter().filter_map(|&at| left.get(at as usize).copied()).collect())
        }
        (first, second) => first.or(second),
    }
}

/// The masks of a job that submits another are no limit on that one.
fn own_mask(context: &Context, gpus: u32, name: &str) -> Option<String> {
    let is_in_a_job = std::env::var_os(variables::JOB_ID).is_some();
    std::env::var(name).ok().filter(|_| gpus > 0 && !is_in_a_job && pool_path::is_personal(&context.pool))
}

/// Refuses a command that would use other cards than those that are locked for it.
pub fn check(context: &Context, spec: &Spec) -> Result<()> {
    // The setup text is not checked, since gpudibs sets the mask after it has run.
    for words in import_paths::commands_of(&Spec { setup: None, ..spec.clone() }) {
        let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy().into_owned()));
        if let Some((assignment, cards)) = fixed_mask(&words) {
            let named: Option<BTreeSet<u32>> =
                cards.split(',').map(|card| card.trim().parse().ok()).collect();
            let (asked, are_all_taken) =
                (&spec.needs.gpu_ids, spec.needs.gpu_ids.len() == spec.needs.gpus as usize);
            // On AMD, the masks count otherwise than --gpu-ids does.
            let counts_alike = assignment.starts_with(CUDA_MASK)
                && spec.needs.vendor.is_none_or(|it| it == Wanted::Only(Vendor::Nvidia));
            if !(counts_alike
                && are_all_taken
                && named.is_some_and(|named| named.iter().all(|card| asked.contains(card))))
            {
                let or_ask = if counts_alike {
                    format!(", or ask for these very cards with --gpu-ids {cards}")
                } else {
                    String::new()
                };
                return Err(Failure::usage(format!(
                    "with {assignment}, the job would use other cards than those that are locked for it"
                ))
                .hint(format!("leave it out, since gpudibs sets it{or_ask}")));
            }
        }
        let has = |flag: &str| words.iter().any(|word| word.split('=').next() == Some(flag));
        let runs =
            |program: &str| words.iter().any(|word| shell_text::program_name(word.as_ref()) == program);
        if let Some((program, flag)) = FLAGS.iter().find(|(program, flag)| runs(program) && has(flag))
            && !words.iter().any(|word| word.contains('$') && word.contains(CUDA_MASK))
        {
            context.warn(format!(
                "with {flag}, {program} ignores CUDA_VISIBLE_DEVICES and may take other people's cards"
            ));
        }
    }
    Ok(())
}

/// Finds a literal mask in a command, such as `CUDA_VISIBLE_DEVICES=0,1`. Returns the assignment and its value.
fn fixed_mask(words: &[String]) -> Option<(&str, &str)> {
    let is_prefix = |word: &&String| {
        word.contains('=') || word.starts_with('-') || BEFORE_ASSIGNMENT.contains(&word.as_str())
    };
    let after_env = words.iter().skip_while(|word| shell_text::program_name(word.as_ref()) != "env").skip(1);
    words.iter().take_while(is_prefix).chain(after_env.take_while(is_prefix)).find_map(|word| {
        let (name, cards) = word.split_once('=')?;
        (MASKS.contains(&name) && !cards.contains('$') && !["", "-1"].contains(&cards.trim()))
            .then_some((word.as_str(), cards))
    })
}
