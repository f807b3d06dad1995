//! The XML that `nvidia-smi -q -x` prints, from driver 375 on.

use gpudibs_policy::{Gpu, InvalidValue};
use roxmltree::{Document, Node};

use super::reading::{Kind, Reading, Readings, SeenProcess, fault};
use super::topology;

pub fn parse(output: &[u8]) -> Result<Readings, InvalidValue> {
    // Process names come raw, with any bytes in them, and warnings and a DOCTYPE may surround the log.
    let text = String::from_utf8_lossy(output)
        .replace(|c: char| (c.is_control() && c != '\n') || matches!(c, '\u{fffe}' | '\u{ffff}'), " ");
    let (start, end) = text
        .find("<nvidia_smi_log")
        .zip(text.rfind("</nvidia_smi_log>"))
        .filter(|(start, end)| start < end)
        .ok_or("it printed no XML")?;
    let text = format!("{}</nvidia_smi_log>", &text[start..end]);
    let document = Document::parse(&text).map_err(|error| format!("its XML is broken: {error}"))?;
    let root = document.root_element();
    let cards: Vec<Reading> =
        (0..).zip(children(root, "gpu")).map(|(index, gpu)| read_card(index, gpu)).collect();
    Ok(Readings {
        driver_version: value(root, &["driver_version"]).map(Into::into),
        cuda_version: value(root, &["cuda_version"]).and_then(|text| text.parse().ok()),
        incomplete: number(root, &["attached_gpus"]).is_some_and(|attached| attached > cards.len() as u64),
        cards,
    })
}

/// Cards come in PCI order, which is their index. `minor_number` is another order.
fn read_card(index: u32, node: Node) -> Reading {
    let gpu = Gpu {
        index,
        uuid: value(node, &["uuid"]).filter(|uuid| uuid.starts_with("GPU-")).unwrap_or_default().into(),
        name: value(node, &["product_name"]).map(Into::into),
        utilization_gpu: number(node, &["utilization", "gpu_util"]),
        temperature_c: number(node, &["temperature", "gpu_temp"]),
        mig: value(node, &["mig_mode", "current_mig"]) == Some("Enabled"),
        fault: find_fault(node).map(Into::into),
        exclusive_process: value(node, &["compute_mode"]) == Some("Exclusive_Process"),
        pci_path: node.attribute("id").and_then(topology::bus_id).map(|id| topology::pci_path(&id)),
        ..with_memory(node)
    };
    let list = children(node, "processes")
        .next()
        .filter(|list| list.text().is_none_or(|text| text.trim().is_empty()));
    let processes = |is_wanted: &dyn Fn(&Node) -> bool| {
        list.map(|list| children(list, "process_info").filter(is_wanted).map(read_process).collect())
    };
    // The XML has no UUIDs for MIG slices. `smi` gets them from `nvidia-smi -L`.
    let slice = |slice: Node| {
        let instance = |node: Node| ["gpu_instance_id", "compute_instance_id"].map(|id| number(node, &[id]));
        Reading {
            gpu: Gpu {
                slice: number(slice, &["index"]).map(|number| number as u32),
                name: gpu.name.clone(),
                ..with_memory(slice)
            },
            processes: processes(&|process| instance(*process) == instance(slice)),
            slices: Vec::new(),
        }
    };
    let slices =
        children(node, "mig_devices").flat_map(|list| children(list, "mig_device")).map(slice).collect();
    Reading { gpu, processes: processes(&|_| true), slices }
}

fn with_memory(node: Node) -> Gpu {
    let memory = |figure| number(node, &["fb_memory_usage", figure]);
    Gpu {
        memory_total_mb: memory("total"),
        memory_used_mb: memory("used"),
        memory_free_mb: memory("free"),
        memory_reserved_mb: memory("reserved"),
        ..Gpu::default()
    }
}

fn read_process(node: Node) -> SeenProcess {
    SeenProcess {
        pid: number(node, &["pid"]).unwrap_or(0) as u32,
        kind: match value(node, &["type"]) {
            Some("G") => Kind::Graphics,
            Some("C+G") => Kind::Both,
            _ => Kind::Compute,
        },
        program: value(node, &["process_name"]).map(Into::into),
        memory_mb: number(node, &["used_memory"]),
    }
}

fn find_fault(node: Node) -> Option<&'static str> {
    let says = |word: &str| {
        node.descendants()
            .any(|part| part.text().is_some_and(|text| text.trim().trim_matches(['[', ']']) == word))
    };
    let asks_for = |action: &str| ["Reset", "Reboot", "Drain"].iter().any(|word| action.contains(word));
    if says("GPU is lost") {
        Some(fault::LOST)
    } else if says("GPU requires reset")
        || value(node, &["gpu_recovery_action"]).is_some_and(asks_for)
        || value(node, &["gpu_reset_status", "reset_required"]) == Some("Yes")
    {
        Some(fault::RECOVERY)
    } else if value(node, &["remapped_rows", "remapped_row_failure"]) == Some("Yes") {
        Some(fault::ROW_REMAP)
    } else if value(node, &["compute_mode"]) == Some("Prohibited") {
        Some(fault::PROHIBITED)
    } else {
        None
    }
}

/// Direct children only: `fb_memory_usage` recurs inside MIG devices.
fn children<'a, 'x>(node: Node<'a, 'x>, name: &str) -> impl Iterator<Item = Node<'a, 'x>> {
    node.children().filter(move |child| child.has_tag_name(name))
}

fn value<'a>(node: Node<'a, '_>, path: &[&str]) -> Option<&'a str> {
    Some(path.iter().try_fold(node, |node, name| children(node, name).next())?.text()?.trim())
}

/// The number in `512 MiB` or `10.3 %`. Any of them may be words instead. No true one needs more than
/// 32 bits, so none overflows a pid or a sum.
fn number(node: Node, path: &[&str]) -> Option<u64> {
    let number: f64 = value(node, path)?.split(' ').next()?.parse().ok()?;
    (0.0..=f64::from(u32::MAX)).contains(&number).then(|| number.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(inside: &[u8]) -> Gpu {
        let head = b"WARNING: infoROM\n<?xml version=\"1.0\" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM \"x.dtd\">\n<nvidia_smi_log><gpu><uuid>GPU-a</uuid>";
        parse(&[head, inside, b"</gpu></nvidia_smi_log>\nWARNING"].concat())
            .unwrap()
            .cards
            .remove(0)
            .into_gpu()
    }

    #[test]
    fn raw_bytes_in_a_process_name_do_no_harm() {
        let gpu = card(b"<processes><process_info><pid>7</pid><type>M+C</type><process_name>\xff\x01</process_name></process_info></processes>");
        assert_eq!(gpu.process_count, Some(1));
    }

    #[test]
    fn words_in_place_of_figures_are_unknown_and_never_zero() {
        let gpu = card(b"<fb_memory_usage><used>N/A</used></fb_memory_usage><processes>N/A</processes>");
        assert_eq!((gpu.memory_used_mb, gpu.process_count, gpu.fault), (None, None, None));
    }

    #[test]
    fn a_mig_cards_memory_is_its_own_and_not_a_slices() {
        let gpu = card(
            b"<mig_mode><current_mig>Enabled</current_mig></mig_mode>\
              <mig_devices><mig_device><fb_memory_usage><total>10 MiB</total></fb_memory_usage></mig_device></mig_devices>\
              <fb_memory_usage><total>80 MiB</total></fb_memory_usage>",
        );
        assert_eq!((gpu.mig, gpu.memory_total_mb), (true, Some(80)));
    }

    #[test]
    fn each_fault_is_named_and_lifetime_ecc_counts_are_none() {
        let cases: [(&[u8], _); 6] = [
            (b"<utilization><gpu_util>GPU is lost</gpu_util></utilization>", Some(fault::LOST)),
            (b"<gpu_recovery_action>Reboot</gpu_recovery_action>", Some(fault::RECOVERY)),
            (
                b"<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>",
                Some(fault::ROW_REMAP),
            ),
            (b"<compute_mode>Prohibited</compute_mode>", Some(fault::PROHIBITED)),
            (b"<gpu_recovery_action>None</gpu_recovery_action>", None),
            (
                b"<ecc_errors><aggregate><dram_uncorrectable>9</dram_uncorrectable></aggregate></ecc_errors>",
                None,
            ),
        ];
        for (inside, fault) in cases {
            assert_eq!(card(inside).fault.as_deref(), fault);
        }
    }
}
