#!/bin/sh
wc -w SKILL.md
