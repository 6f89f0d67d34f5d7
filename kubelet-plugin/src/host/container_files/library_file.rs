//! The parts of a shared library's ELF file that are the same in each library that the plugin writes.
//!
//! The file is loaded at address 0, so an offset is also an address.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::Context;
use elf::ElfStream;
use elf::endian::AnyEndian;
use object::elf::*;
use object::write::StringId;
use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, SectionIndex, Writer};

/// The largest page of the processors that NVIDIA's driver runs on.
pub const PAGE: u64 = 64 << 10;
const SYMBOL_SIZE: u64 = 24;

/// The library's processor, and the names of the functions that it exports.
pub fn exports(library: &Path) -> anyhow::Result<(u16, Vec<String>)> {
    let mut file = ElfStream::<AnyEndian, _>::open_stream(File::open(library)?)?;
    let machine = file.ehdr.e_machine;
    let (symbols, strings) = file.dynamic_symbol_table()?.context("it has no symbols")?;
    let functions = symbols.iter().filter(|symbol| !symbol.is_undefined() && symbol.st_symtype() == STT_FUNC);
    let names = functions.map(|symbol| Ok(strings.get(symbol.st_name as usize)?.to_owned()));
    Ok((machine, names.collect::<anyhow::Result<_>>()?))
}

/// The entries of the dynamic section that name the library and those that it needs.
pub fn add_names<'a>(writer: &mut Writer<'a>, soname: &'a str, needed: &[&'a str]) -> Vec<(i64, StringId)> {
    let mut names = Vec::from_iter(needed.iter().map(|path| (DT_NEEDED, writer.add_dynamic_string(path.as_bytes()))));
    names.push((DT_SONAME, writer.add_dynamic_string(soname.as_bytes())));
    names
}

/// The section for code.
pub struct Text {
    name: StringId,
    pub index: SectionIndex,
}

/// Numbers the sections in the order of [`write_section_headers`].
pub fn reserve_sections(writer: &mut Writer) -> Text {
    let text = Text { name: writer.add_section_name(b".text"), index: writer.reserve_section_index() };
    writer.reserve_hash_section_index();
    writer.reserve_dynsym_section_index();
    writer.reserve_dynstr_section_index();
    writer.reserve_dynamic_section_index();
    writer.reserve_shstrtab_section_index();
    text
}

/// Where the tables are by which symbols are found.
pub struct Tables {
    hash: u64,
    symbols: u64,
    strings: u64,
}

impl Tables {
    pub fn reserve(writer: &mut Writer, buckets: u32) -> Tables {
        let symbol_count = writer.dynamic_symbol_count();
        Tables {
            hash: writer.reserve_hash(buckets, symbol_count) as u64,
            symbols: writer.reserve_dynsym() as u64,
            strings: writer.reserve_dynstr() as u64,
        }
    }

    /// The entries of the dynamic section that point at them.
    pub fn entries(&self, writer: &mut Writer) -> Vec<(i64, u64)> {
        vec![
            (DT_HASH, self.hash),
            (DT_SYMTAB, self.symbols),
            (DT_SYMENT, SYMBOL_SIZE),
            (DT_STRTAB, self.strings),
            (DT_STRSZ, writer.dynstr_len() as u64),
        ]
    }
}

pub fn segment(kind: u32, permissions: u32, place: Range<u64>, alignment: u64) -> ProgramHeader {
    ProgramHeader {
        p_type: kind,
        p_flags: permissions,
        p_offset: place.start,
        p_vaddr: place.start,
        p_paddr: place.start,
        p_filesz: place.end - place.start,
        p_memsz: place.end - place.start,
        p_align: alignment,
    }
}

pub fn write_headers(writer: &mut Writer, machine: u16, segments: &[ProgramHeader]) -> anyhow::Result<()> {
    let header = FileHeader { os_abi: 0, abi_version: 0, e_type: ET_DYN, e_machine: machine, e_entry: 0, e_flags: 0 };
    writer.write_file_header(&header)?;
    writer.write_align_program_headers();
    for segment in segments {
        writer.write_program_header(segment);
    }
    Ok(())
}

pub fn write_dynamic(writer: &mut Writer, names: &[(i64, StringId)], numbers: &[(i64, u64)]) -> anyhow::Result<()> {
    writer.write_align_dynamic();
    for &(tag, name) in names {
        writer.write_dynamic_string(tag, name)?;
    }
    for &(tag, number) in numbers {
        writer.write_dynamic(tag, number)?;
    }
    Ok(())
}

/// `code` is the place of the section `text`, and `dynamic` is the start of the dynamic section.
pub fn write_section_headers(
    writer: &mut Writer,
    text: &Text,
    code: Range<u64>,
    code_alignment: u64,
    tables: &Tables,
    dynamic: u64,
) {
    writer.write_null_section_header();
    writer.write_section_header(&SectionHeader {
        name: Some(text.name),
        sh_type: SHT_PROGBITS,
        sh_flags: (SHF_ALLOC | SHF_EXECINSTR).into(),
        sh_addr: code.start,
        sh_offset: code.start,
        sh_size: code.end - code.start,
        sh_link: 0,
        sh_info: 0,
        sh_addralign: code_alignment,
        sh_entsize: 0,
    });
    writer.write_hash_section_header(tables.hash);
    writer.write_dynsym_section_header(tables.symbols, 1);
    writer.write_dynstr_section_header(tables.strings);
    writer.write_dynamic_section_header(dynamic);
    writer.write_shstrtab_section_header();
}
