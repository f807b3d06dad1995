//! What a job asks of Slurm: the user's options over the pool's defaults.

use std::path::PathBuf;
use std::sync::OnceLock;

use gpudibs_jobs::SlurmAsk;
use gpudibs_policy::Needs;
use gpudibs_pool::text;
use gpudibs_slurm::options::{Program, parse_options};

use super::errors::refuse;
use super::{batch_script, nodes};
use crate::backend::ClusterNode;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::paths::absolute;
use crate::request::{ResourceOptions, parse_count, shape};

/// What gpudibs sets or relies on, each with what to use instead.
const TAKEN: [(&str, &str); 16] = [
    ("array", "use --sweep"),
    ("dependency", "use --after-ok or --after-any"),
    ("output", "the logs are in the job's folder"),
    ("error", "the logs are in the job's folder"),
    ("nodes", "use --nodes"),
    ("hold", "use --hold"),
    ("wait", "use `gpudibs run`"),
    ("clusters", "make a pool on that cluster"),
    ("quiet", "gpudibs reads what sbatch prints"),
    ("requeue", "use --retries"),
    ("no-requeue", "it is the default, without --retries"),
    ("export", "use --env or --clean-env"),
    ("comment", "gpudibs finds its jobs by that"),
    ("wrap", "use --cmd"),
    ("test-only", "use --dry-run"),
    ("open-mode", "the logs are in the job's folder"),
];

/// What `options` leaves out stays as in `old`, or else is the pool's default.
pub fn resolve(
    context: &Context,
    options: &ResourceOptions,
    old: Option<&SlurmAsk>,
    needs: &mut Needs,
    has_gpu_count: bool,
    known_nodes: &OnceLock<Vec<ClusterNode>>,
) -> Result<SlurmAsk> {
    let (nodes, total) = options.nodes_and_total_gpus()?;
    let old = old.cloned().map_or_else(|| defaults(context), Ok)?;
    let mut ask = SlurmAsk {
        partition: options.partition.clone().or(old.partition),
        qos: qos(context, options, old.qos, needs)?,
        account: options.account.clone().or(old.account),
        cpus: options
            .cpus
            .as_deref()
            .map(|text| parse_count(text, "processors", 1))
            .transpose()?
            .or(old.cpus),
        mem: options.mem.as_ref().map(|mem| mem.to_string_lossy().into()).or(old.mem),
        nodes: nodes.or(old.nodes),
        options: old
            .options
            .into_iter()
            .chain(options.sbatch_option.iter().flat_map(|option| words(option)))
            .collect(),
        template: options
            .sbatch_template
            .as_ref()
            .map(|path| template(absolute(path)?))
            .transpose()?
            .or(old.template),
    };
    if let Some(total) = total {
        let most = || {
            let all = known_nodes.get().cloned().map_or_else(|| nodes::all(&context.pool), Ok)?;
            nodes::gpus_per_node(known_nodes.get_or_init(|| all), &ask, needs)
        };
        let (nodes, gpus) = shape(total, nodes, has_gpu_count.then_some(needs.gpus), most)?;
        (ask.nodes, needs.gpus) = (Some(nodes), gpus);
    }
    check(&ask, needs).map(|()| ask)
}

/// The quality of service. That of a pre-emptible job is the pool's choice.
fn qos(
    context: &Context,
    options: &ResourceOptions,
    old: Option<String>,
    needs: &Needs,
) -> Result<Option<String>> {
    let site = &context.pool.settings.slurm;
    match (needs.preemptible, &options.qos, &site.preemptible_qos) {
        (false, None, _) if options.preemptible.is_some() && old == site.preemptible_qos => {
            Ok(site.qos.clone())
        }
        (false, asked, _) => Ok(asked.clone().or(old)),
        (true, _, None) => Err(Failure::usage("this Slurm pool has no QOS for --preemptible")
            .hint("the pool's owner can name one as slurm.preemptible_qos in pool.toml")),
        (true, Some(asked), Some(qos)) if asked != qos => {
            Err(Failure::usage(format!("--preemptible means --qos {qos} in this pool"))
                .hint("leave out one of the two"))
        }
        (true, _, qos) => Ok(qos.clone()),
    }
}

fn defaults(context: &Context) -> Result<SlurmAsk> {
    let (pool, site) = (&context.pool, &context.pool.settings.slurm);
    let path = site.template.as_ref().map(|path| pool.path().join(path));
    Ok(SlurmAsk {
        partition: site.partition.clone(),
        qos: site.qos.clone(),
        account: site.account.clone(),
        cpus: site.cpus,
        mem: site.mem.clone(),
        nodes: None,
        options: site.options.iter().flat_map(|option| words(option)).collect(),
        template: path.map(|path| template(absolute(&path)?)).transpose()?,
    })
}

/// `-C a100` and `--constraint a100` become one word, so that no value is taken for the script.
fn words(option: &str) -> Option<String> {
    Some(match option.trim().split_once(' ').filter(|(name, _)| !name.contains('=')) {
        Some((name, value)) => {
            format!("{name}{}{}", if name.starts_with("--") { "=" } else { "" }, value.trim())
        }
        None => option.trim().into(),
    })
    .filter(|word| !word.is_empty())
}

fn template(path: PathBuf) -> Result<String> {
    let template = text::read(&path).map_err(Failure::as_usage)?;
    if template.lines().filter(|line| line.contains(batch_script::RUN)).count() != 1 {
        return Err(Failure::usage(format!(
            "{} must have {} on one line, where the job goes",
            path.display(),
            batch_script::RUN
        )));
    }
    Ok(template)
}

fn check(ask: &SlurmAsk, needs: &Needs) -> Result<()> {
    let mut texts =
        [&ask.partition, &ask.qos, &ask.account, &needs.gpu_model].into_iter().flatten().chain(&ask.options);
    if let Some(text) = texts.find(|text| text.is_empty() || text.contains(char::is_control)) {
        return Err(Failure::usage(format!(
            "`{text}` cannot go to Slurm: it is empty, or has a control character"
        )));
    }
    if let Some(mem) = ask.mem.as_ref().filter(|mem| *mem != "0" && !is_size(mem)) {
        return Err(Failure::usage(format!("`{mem}` is not a clear size"))
            .hint("write it with its unit, as in 64G or 500M"));
    }
    if !needs.hosts.is_empty() && needs.hosts.len() != ask.nodes.unwrap_or(1) as usize {
        return Err(refuse("a choice of hosts", "Slurm takes every node that is named")
            .hint("use --exclude-host, or a constraint"));
    }
    ask.options.iter().try_for_each(check_option)
}

fn check_option(word: &String) -> Result<()> {
    let refusal = |why: &str| Failure::usage(format!("gpudibs cannot pass {word} to sbatch: {why}"));
    let (options, _) = parse_options(Program::Sbatch, std::slice::from_ref(word))
        .map_err(|error| refusal(&error.to_string()))?;
    if options.is_empty() {
        return Err(refusal("an option starts with - and has a name"));
    }
    let taken = TAKEN.iter().find(|(name, _)| options.iter().any(|option| option.name == *name));
    taken.map_or(Ok(()), |(_, instead)| Err(refusal(instead)))
}

fn is_size(text: &str) -> bool {
    let text = text.to_uppercase();
    text.trim_end_matches('B')
        .strip_suffix(['K', 'M', 'G', 'T'])
        .is_some_and(|number| number.parse::<u32>().is_ok())
}
