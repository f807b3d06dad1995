//! Having hosts start the user's runner after a reboot.

use gpudibs_protocol::Autostart;

use super::drivers::ask_all;
use crate::backend::AutostartReport;
use crate::context::Context;
use crate::failure::Result;

/// `names` are the hosts to ask, or empty for all.
pub fn set(context: &Context, names: &[String], is_on: bool) -> Result<Vec<AutostartReport>> {
    let is_meant = |name: &String, is_enabled| {
        if names.is_empty() { is_enabled || !is_on } else { names.contains(name) }
    };
    let meant = context.hosts()?.iter().filter(|host| is_meant(&host.name, host.enabled)).cloned();
    let (shared, unshared): (Vec<_>, Vec<_>) = meant.partition(|host| host.shared);
    for host in unshared.iter().filter(|_| is_on) {
        context.warn(format!(
            "{} is left out: it has no shared disk, so its runner lives on this machine",
            host.name
        ));
    }
    let answers = ask_all(context, shared, |drivers, host| drivers.connections.ask(host, Autostart(is_on)))?;
    let reports = answers.into_iter().map(|(host, answer)| AutostartReport {
        host: host.name,
        autostart: answer.is_ok().then_some(is_on),
        error: answer.err().map(|error| error.to_string()),
    });
    Ok(reports.collect())
}
