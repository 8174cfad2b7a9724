#!/bin/sh
# Prints alertmanager.yaml with TELEGRAM_BOT_TOKEN and TELEGRAM_CHAT_ID filled in. With neither, nothing is sent.
set -eu
file=$(dirname "$0")/alertmanager.yaml
token=${TELEGRAM_BOT_TOKEN:-}
chat=${TELEGRAM_CHAT_ID:-}
if [ -z "$token$chat" ]; then
    exec sed '/telegram_configs:/,$d' "$file"
fi
if ! printf '%s %s\n' "$token" "$chat" | tr '\n' . | grep -Eqx '[0-9]+:[A-Za-z0-9_-]+ -?[0-9]+[.]'; then
    echo "Set both TELEGRAM_BOT_TOKEN, such as 123456:ABC-def, and TELEGRAM_CHAT_ID, a number." >&2
    exit 2
fi
# The shell's own printf keeps the token off every command line.
while IFS= read -r line; do
    case $line in
    *bot_token:*) printf '%s: "%s"\n' "${line%%:*}" "$token" ;;
    *chat_id:*) printf '%s: %s\n' "${line%%:*}" "$chat" ;;
    *) printf '%s\n' "$line" ;;
    esac
done <"$file"
