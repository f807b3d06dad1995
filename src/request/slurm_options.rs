//! The options that only Slurm knows, and the nodes and GPUs that follow from them.

use std::ffi::OsString;
use std::path::PathBuf;

use gpudibs_jobs::SlurmAsk;
use gpudibs_policy::{Needs, count};
use gpudibs_pool::text;

use super::Resolver;
use super::gpu_options::parse_count;
use crate::context::absolute;
use crate::failure::{Failure, Result};
use crate::slurm::{self, batch_script, nodes};
use crate::user_settings::UserSettings;

const SLURM: &str = "In a Slurm pool";
/// What gpudibs sets or relies on, each with its letter and what to use instead.
const TAKEN: [(&str, &str, &str); 16] = [
    ("array", "a", "use --sweep"),
    ("dependency", "d", "use --after-ok or --after-any"),
    ("output", "o", "the logs are in the job's folder"),
    ("error", "e", "the logs are in the job's folder"),
    ("nodes", "N", "use --nodes"),
    ("hold", "H", "use --hold"),
    ("wait", "W", "use `gpudibs run`"),
    ("clusters", "M", "make a pool on that cluster"),
    ("quiet", "Q", "gpudibs reads what sbatch prints"),
    ("requeue", "", "use --retries"),
    ("no-requeue", "", "it is the default, without --retries"),
    ("export", "", "use --env or --clean-env"),
    ("comment", "", "gpudibs finds its jobs by that"),
    ("wrap", "", "use --cmd"),
    ("test-only", "", "use --dry-run"),
    ("open-mode", "", "the logs are in the job's folder"),
];

#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct SlurmOptions {
    /// The partition [default for each of these: under [slurm] in pool.toml]
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    partition: Option<String>,
    /// The quality of service
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    qos: Option<String>,
    /// The account to charge
    #[arg(long, value_name = "NAME", help_heading = SLURM)]
    account: Option<String>,
    /// Processors on each node
    #[arg(long, value_name = "N", help_heading = SLURM)]
    cpus: Option<OsString>,
    /// Memory on each node, such as 64G
    #[arg(long, value_name = "SIZE", help_heading = SLURM)]
    mem: Option<OsString>,
    /// Run the command once on each of this many nodes, with what torchrun needs
    #[arg(long, value_name = "N", help_heading = SLURM)]
    nodes: Option<OsString>,
    /// The same, on as few nodes as hold this many GPUs. A count may be a product, such as 4*2
    #[arg(long, value_name = "N", help_heading = SLURM)]
    total_gpus: Option<OsString>,
    /// Anything else for sbatch, such as --sbatch-option=--constraint=a100
    #[arg(long, value_name = "OPTION", allow_hyphen_values = true, help_heading = SLURM)]
    sbatch_option: Vec<String>,
    /// A batch script with a line {run}, where the job goes
    #[arg(long, value_name = "FILE", help_heading = SLURM)]
    sbatch_template: Option<PathBuf>,
}

impl SlurmOptions {
    /// Those that may hold a sweep's placeholders.
    pub fn templates(&mut self) -> impl Iterator<Item = &mut OsString> {
        [&mut self.cpus, &mut self.mem, &mut self.nodes, &mut self.total_gpus].into_iter().flatten()
    }

    pub fn name_templates(&mut self) -> impl Iterator<Item = &mut String> {
        [&mut self.partition, &mut self.qos, &mut self.account]
            .into_iter()
            .flatten()
            .chain(&mut self.sbatch_option)
    }

    /// What is not given stays as in `old`, or else is the pool's default. `has_gpus` says whether `--gpus` was given.
    pub fn applied_to(
        &self,
        old: Option<&SlurmAsk>,
        needs: &mut Needs,
        has_gpus: bool,
        resolver: &mut Resolver,
    ) -> Result<Option<SlurmAsk>> {
        let number =
            |text: &Option<OsString>, of| text.as_deref().map(|text| parse_count(text, of, 1)).transpose();
        let (nodes, total) = (number(&self.nodes, "nodes")?, number(&self.total_gpus, "GPUs")?);
        if !resolver.context.is_slurm() {
            if (SlurmOptions { total_gpus: None, nodes: None, ..self.clone() }) != SlurmOptions::default()
                || nodes > Some(1)
            {
                return Err(Failure::usage(
                    "--partition, --qos, --account, --cpus, --mem, --nodes and --sbatch-… need a Slurm pool",
                )
                .hint("here a job runs on one host, and only its GPUs are set aside; for their memory there is --min-free-mem-gb"));
            }
            if let Some(total) = total {
                needs.gpus = shape(total, Some(1), has_gpus.then_some(needs.gpus), || Ok(total))?.1;
            }
            return Ok(None);
        }
        let old = old.cloned().map_or_else(|| defaults(resolver), Ok)?;
        let mut ask = SlurmAsk {
            partition: self.partition.clone().or(old.partition),
            qos: self.qos.clone().or(old.qos),
            account: self.account.clone().or(old.account),
            cpus: number(&self.cpus, "processors")?.or(old.cpus),
            mem: self.mem.as_ref().map(|mem| mem.to_string_lossy().into()).or(old.mem),
            nodes: nodes.or(old.nodes),
            options: old
                .options
                .into_iter()
                .chain(self.sbatch_option.iter().flat_map(|option| words(option)))
                .collect(),
            template: self
                .sbatch_template
                .as_ref()
                .map(|path| template(absolute(path)?))
                .transpose()?
                .or(old.template),
        };
        if let Some(total) = total {
            let most = || nodes::gpus_per_node(resolver.nodes()?, &ask, needs);
            let (nodes, gpus) = shape(total, nodes, has_gpus.then_some(needs.gpus), most)?;
            (ask.nodes, needs.gpus) = (Some(nodes), gpus);
        }
        check(&ask, needs).map(|()| Some(ask))
    }
}

fn defaults(resolver: &Resolver) -> Result<SlurmAsk> {
    let (pool, site) = (&resolver.context.pool, &resolver.context.pool.settings.slurm);
    let path =
        UserSettings::load()?.sbatch_template.or(site.template.as_ref().map(|path| pool.path().join(path)));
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

/// The nodes, and the GPUs on each.
fn shape(
    total: u32,
    nodes: Option<u32>,
    gpus: Option<u32>,
    most: impl FnOnce() -> Result<u32>,
) -> Result<(u32, u32)> {
    let (per_node, cause) = match (nodes, gpus) {
        (_, Some(gpus)) => (gpus, format!("nodes of {gpus}, by --gpus")),
        (Some(nodes), None) => (total / nodes, count(nodes as usize, "node")),
        (None, None) => most().map(|most| (most.min(total), format!("nodes of {most}")))?,
    };
    match total
        .checked_div(per_node)
        .filter(|&found| found * per_node == total && nodes.is_none_or(|nodes| nodes == found))
    {
        Some(nodes) => Ok((nodes, per_node)),
        None => Err(Failure::usage(format!("{total} GPUs do not divide among {cause}"))
            .hint("choose the split with --nodes, or with --gpus for each node")),
    }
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
        return Err(slurm::refuse("a choice of hosts", "Slurm takes every node that is named")
            .hint("use --exclude-host, or a constraint"));
    }
    for option in &ask.options {
        let Some(name) = option.strip_prefix('-') else {
            return Err(Failure::usage(format!("the sbatch option `{option}` does not start with -")));
        };
        let long = name.strip_prefix('-').and_then(|name| name.split('=').next());
        let is_it = |(full, letter, _): &&(&str, &str, &str)| {
            long.map_or(!letter.is_empty() && name.starts_with(letter), |long| long == *full)
        };
        if let Some((.., instead)) = TAKEN.iter().find(is_it) {
            return Err(Failure::usage(format!("gpudibs cannot pass {option} to sbatch: {instead}")));
        }
    }
    Ok(())
}

fn is_size(text: &str) -> bool {
    let text = text.to_uppercase();
    text.trim_end_matches('B')
        .strip_suffix(['K', 'M', 'G', 'T'])
        .is_some_and(|number| number.parse::<u32>().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_total_takes_as_few_nodes_as_hold_it_and_must_divide() {
        let of = |total, nodes, gpus| shape(total, nodes, gpus, || Ok(8)).ok();
        assert_eq!(
            [3, 8, 12, 16].map(|total| of(total, None, None)),
            [Some((1, 3)), Some((1, 8)), None, Some((2, 8))]
        );
        assert_eq!([2, 5, 24].map(|nodes| of(12, Some(nodes), None)), [Some((2, 6)), None, None]);
        assert_eq!(
            [of(12, None, Some(4)), of(12, Some(2), Some(4)), of(12, None, Some(0))],
            [Some((3, 4)), None, None]
        );
    }
}
